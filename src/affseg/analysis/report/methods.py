"""The methods paragraph, written from the settings that were used, and the papers that it cites."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import metadata
from typing import TYPE_CHECKING

from affseg.analysis.correcting.corrected import Corrected
from affseg.analysis.correcting.journal import Verdict
from affseg.analysis.report.contents import ReportContents
from affseg.geometry import UNIT_SYMBOLS, format_shape
from affseg.settings.schema import AugmentSettings, Settings

if TYPE_CHECKING:
    from affseg.network.model import ModelInfo


@dataclass(frozen=True)
class Paper:
    citation: str
    address: str


#: By the words that cite them.
PAPERS = {
    "Bailoni et al. 2022": Paper(
        "Bailoni A, et al. (2022). GASP, a generalized framework for agglomerative clustering of signed graphs and "
        "its application to instance segmentation. CVPR 2022.",
        "https://arxiv.org/abs/1906.11713",
    ),
    "Jordan et al. 2024": Paper(
        "Jordan K, et al. (2024). Muon: an optimizer for hidden layers in neural networks.",
        "https://kellerjordan.github.io/posts/muon/",
    ),
    "Lehmann and Legland 2012": Paper(
        "Lehmann G, Legland D (2012). Efficient N-dimensional surface estimation using Crofton formula and "
        "run-length encoding. The Insight Journal.",
        "https://hdl.handle.net/10380/3342",
    ),
    "Meilă 2007": Paper(
        "Meilă M (2007). Comparing clusterings—an information based distance. Journal of Multivariate Analysis 98, "
        "873-895.",
        "https://doi.org/10.1016/j.jmva.2006.11.013",
    ),
    "napari contributors 2019": Paper(
        "napari contributors (2019). napari: a multi-dimensional image viewer for Python. Zenodo.",
        "https://doi.org/10.5281/zenodo.3555620",
    ),
    "Ronneberger et al. 2015": Paper(
        "Ronneberger O, Fischer P, Brox T (2015). U-Net: convolutional networks for biomedical image segmentation. "
        "MICCAI 2015, 234-241.",
        "https://doi.org/10.1007/978-3-319-24574-4_28",
    ),
    "Sheridan et al. 2023": Paper(
        "Sheridan A, et al. (2023). Local shape descriptors for neuron segmentation. Nature Methods 20, 295-303.",
        "https://doi.org/10.1038/s41592-022-01711-z",
    ),
    "Turaga et al. 2010": Paper(
        "Turaga SC, et al. (2010). Convolutional networks can learn to generate affinity graphs for image "
        "segmentation. Neural Computation 22, 511-538.",
        "https://doi.org/10.1162/neco.2009.10-08-881",
    ),
    "Wolf et al. 2018": Paper(
        "Wolf S, et al. (2018). The mutex watershed: efficient, parameter-free image partitioning. ECCV 2018, 571-587.",
        "https://doi.org/10.1007/978-3-030-01225-0_34",
    ),
}
_OPTIMISERS = {"muon": "Muon (Jordan et al. 2024)", "adamw": "AdamW", "adam": "Adam", "radam": "RAdam", "sgd": "SGD"}
_WHO_TRAINED_IT = "[state who trained it, and on what data]"
_LOSSES = {"bce": "binary cross-entropy", "mse": "mean squared error"}
_WARPS = {"rotation": "rotation", "zoom": "zoom", "elastic": "elastic deformation"}
_AUGMENTATIONS = {
    "mirror": "mirroring",
    "transpose": "transposition",
    **_WARPS,
    "contrast": "contrast",
    "brightness": "brightness",
    "gamma": "gamma",
    "noise": "noise",
    "blur": "blur",
    "slipped_planes": "slipped planes",
    "missing_planes": "missing planes",
}


def write_methods(facts: ReportContents) -> str:
    work = "segmented and measured" if facts.corrected else "measured"
    version = metadata.version("napari-affseg")
    sentences = [f"Objects were {work} with napari-affseg {version} in napari (napari contributors 2019)."]
    if corrected := facts.corrected:
        if facts.model:
            sentences += [*_network(facts.model), *_training(facts.model, facts)]
            sentences += ["The image was resampled to the voxel size of the training data."] * facts.is_resampled
        else:
            sentences.append("Affinities (Turaga et al. 2010) came from [name and cite the model here].")
        sentences += [*_watershed(corrected.segmentation.settings, len(corrected.box.shape)), *_review(corrected)]
    return " ".join([*sentences, *_measuring(facts)])


def papers_in(text: str) -> list[Paper]:
    cited = set(re.findall(r"\(([^()]+)\)", text))
    return [paper for words, paper in PAPERS.items() if words in cited]


def _network(model: ModelInfo) -> Iterator[str]:
    settings, network = model.settings, model.settings.network
    low, high = settings.data.percentiles
    exception = ", unless those measured noise, debris, shading or fill and not the specimen" if model.contrast else ""
    yield f"Each channel was scaled so that its percentiles {low:g} and {high:g} became 0 and 1{exception}."
    side_task = ", with local shape descriptors (Sheridan et al. 2023) as an auxiliary task"
    yield (
        f"A {settings.ndim}D U-Net (Ronneberger et al. 2015) with {_count(network.depth, 'level')} and "
        f"{network.width} feature maps at the finest predicted the foreground and affinities (Turaga et al. 2010) at "
        f"{len(settings.offsets)} offsets{side_task * (settings.targets.descriptor_weight > 0)}."
    )


def _training(model: ModelInfo, facts: ReportContents) -> Iterator[str]:
    settings, options, training = model.settings, model.settings.training, facts.training
    data = " on simulated objects" if model.pretraining else ""
    if training and not model.pretraining:
        partly = "partly " * any(pair.sparse or pair.mask for pair in training.pairs)
        data = f" on {_count(sum(pair.raw.samples for pair in training.pairs), f'{partly}labelled image')}"
    course = f"trained{data} for {_count(model.step, 'step')}{_start(model, facts)}"
    if facts.loaded_as:
        yield f"The model was loaded from the file {facts.loaded_as}, and had been {course} {_WHO_TRAINED_IT}."
    else:
        yield f"It was {course}{f' {_WHO_TRAINED_IT}' * (training is None)}."
    yield (
        f"Each step used {_count(options.batch * options.accumulate, 'patch', 'patches')} of "
        f"{format_shape(options.patch)} {_elements(settings.ndim)}, a {_LOSSES[settings.targets.loss]} loss and the "
        f"optimiser {_OPTIMISERS[options.optimiser]} at a peak learning rate of {options.learning_rate:g}."
    )
    if changes := _augmentations(settings.augment):
        yield f"Patches were augmented by random {_listing(changes)}."


def _start(model: ModelInfo, facts: ReportContents) -> str:
    if not model.started_from:
        # Only of the project's own training is the beginning known.
        return ", starting from random weights" * (facts.training is not None)
    origin = "an earlier model"
    if facts.fine_tuned_from:
        origin = f"a model that was loaded from the file {facts.fine_tuned_from} {_WHO_TRAINED_IT}"
    fixed = ", whose encoder was kept fixed" * model.settings.training.freeze_encoder
    return f", starting from the weights of {origin}{fixed}"


def _augmentations(augment: AugmentSettings) -> list[str]:
    return [
        words
        for name, words in _AUGMENTATIONS.items()
        if getattr(augment, name)
        and getattr(augment, f"{name}_strength")
        and (augment.warped_share or name not in _WARPS)
    ]


def _watershed(settings: Settings, ndim: int) -> Iterator[str]:
    options, data = settings.segment, settings.data
    region = "The image" if data.objects_fill else f"The foreground (probability above {options.foreground:g})"
    seeds = "maxima of the distance from the boundaries"
    if options.seeds == "mutex":
        seeds = "segments of a mutex watershed (Wolf et al. 2018)"
    planes = ", plane by plane," * (ndim == 3 and settings.has_flat_fragments)
    yield f"{region} was cut into fragments{planes} by a watershed seeded at the {seeds}."
    drops_uncertain = options.certainty and not data.objects_fill
    if drops_uncertain and settings.typical is None:
        yield f"Patches of foreground whose affinities nowhere exceeded {options.certainty:g} were left out."
    linking = ""
    if ndim > settings.ndim and settings.has_flat_fragments:
        linking = ", and the planes were linked by their overlap"
    elif ndim > settings.ndim:
        linking = ", with affinities between planes taken from the smoothed predictions within them"
    yield (
        "Fragments were joined by average linkage (Bailoni et al. 2022) down to a mean affinity of "
        f"{options.threshold:.3g}{linking}."
    )
    if drops_uncertain and settings.typical:
        yield (
            f"Objects whose affinities nowhere exceeded {options.certainty:g}, or a higher value for those smaller "
            "than the median labelled object, were removed."
        )
    if options.min_size > 1:
        fate = "joined to a neighbour" if data.objects_fill else "removed"
        yield f"Objects of fewer than {options.min_size:,} {_elements(ndim)} were {fate}."


def _review(corrected: Corrected) -> Iterator[str]:
    deeds = {Verdict.CORRECTED: "corrected or added", Verdict.DELETED: "deleted", Verdict.CONFIRMED: "confirmed"}
    owners = set(corrected.owners.tolist())
    counts = {deed: len(owners.intersection(corrected.with_verdict(verdict))) for verdict, deed in deeds.items()}
    if done := [f"{_count(count, 'object was', 'objects were')} {deed}" for deed, count in counts.items() if count]:
        yield f"On review, {_listing(done)}."
    if owners.intersection(corrected.with_verdict(Verdict.KEPT)):
        yield "Holes in objects were filled."
    filters, elements = corrected.filters, _elements(len(corrected.box.shape))
    rules = {
        f"had fewer than {filters.smallest:,} {elements}": filters.smallest,
        f"had more than {filters.largest or 0:,} {elements}": filters.largest,
        "touched the border of the image": filters.at_border,
    }
    if reasons := [rule for rule, is_used in rules.items() if is_used]:
        yield f"Objects were excluded if they {' or '.join(reasons)} ({corrected.filtered:,} in all)."


def _measuring(facts: ReportContents) -> Iterator[str]:
    frame = facts.table.sums.frame
    ndim, scale = len(frame.voxel_size), f"in {_elements(len(frame.voxel_size))}"
    if facts.table.unit != "pixel":
        size = format_shape(float(f"{step:.4g}") for step in frame.voxel_size)
        scale = f"with {_elements(ndim)} of {size} {UNIT_SYMBOLS.get(frame.unit or '', '[state the unit]')}"
    yield (
        f"{_count(len(facts.table.rows), 'object was', 'objects were')} measured {scale}; "
        f"{'perimeters' if ndim == 2 else 'surfaces'} were estimated by Crofton's formula in {(3**ndim - 1) // 2} "
        "directions (Lehmann and Legland 2012)."
    )
    if facts.table.sums.images:
        yield "Intensities are the stored values, without background subtraction."
    if "class" in facts.table.rows:
        yield "Classes were assigned by a linear classifier of network features, taught by selected examples."
    if facts.matches:
        scores = facts.matches.scores
        yield (
            f"Against {_count(scores.objects, 'reference object')}, the average precision at an intersection over "
            f"union of 0.5 was {scores.ap50:.2f}, and the variation of information (Meilă 2007) {scores.voi:.2f} bits."
        )


def _elements(ndim: int) -> str:
    return "pixels" if ndim == 2 else "voxels"


def _count(number: int, one: str, several: str = "") -> str:
    return f"{number:,} {one if number == 1 else several or one + 's'}"


def _listing(words: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))
