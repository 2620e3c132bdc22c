"""The methods paragraph, written from the settings that were used, and the papers that it cites."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from importlib import metadata
from typing import TYPE_CHECKING, NamedTuple

from affseg.analysis.correcting.corrected import Corrected
from affseg.analysis.correcting.journal import Verdict
from affseg.analysis.report.contents import ReportContents
from affseg.geometry import UNIT_SYMBOLS, format_shape
from affseg.settings.schema import AugmentSettings, Settings
from affseg.text import counted

if TYPE_CHECKING:
    from affseg.network.model import ModelInfo


class Paper(NamedTuple):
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
_GENERAL = "the general model that comes with napari-affseg"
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


def write_methods(contents: ReportContents) -> str:
    work = "segmented and measured" if contents.corrected else "measured"
    version = metadata.version("napari-affseg")
    sentences = [f"Objects were {work} with napari-affseg {version} in napari (napari contributors 2019)."]
    if corrected := contents.corrected:
        if contents.model:
            sentences += [*_network(contents.model), *_training(contents.model, contents)]
            if contents.is_resampled and contents.model.image_diameter:
                sentences.append("The image was resampled, so that its objects had a size that the network knew.")
            elif contents.is_resampled:
                sentences.append("The image was resampled to the voxel size of the training data.")
        else:
            sentences.append("Affinities (Turaga et al. 2010) came from [name and cite the model here].")
        sentences += [*_watershed(corrected.segmentation.settings, corrected.ndim), *_review(corrected)]
    return " ".join([*sentences, *_measuring(contents)])


def papers_in(text: str) -> list[Paper]:
    cited = set(re.findall(r"\(([^()]+)\)", text))
    return [paper for words, paper in PAPERS.items() if words in cited]


def _network(model: ModelInfo) -> Iterator[str]:
    settings, network = model.settings, model.settings.network
    low, high = settings.data.percentiles
    exception = ", unless those measured noise, debris, shading or fill and not the specimen" if model.contrast else ""
    yield f"Each channel was scaled so that its percentiles {low:g} and {high:g} became 0 and 1{exception}."
    side_task = ""
    if settings.targets.descriptor_weight > 0:
        side_task = ", with local shape descriptors (Sheridan et al. 2023) as an auxiliary task"
    yield (
        f"A {settings.ndim}D U-Net (Ronneberger et al. 2015) with {counted(network.depth, 'level')} and "
        f"{network.width} feature maps at the finest predicted the foreground and affinities (Turaga et al. 2010) at "
        f"{len(settings.offsets)} offsets{side_task}."
    )


def _training(model: ModelInfo, contents: ReportContents) -> Iterator[str]:
    if model.image_diameter:
        yield f"It was {_GENERAL}, used without further training, for objects {model.image_diameter:g} pixels across."
        return
    settings, options, training = model.settings, model.settings.training, contents.training
    data = " on simulated objects" if model.pretraining else ""
    if training and not model.pretraining:
        is_partial = any(pair.sparse or pair.mask for pair in training.pairs)
        noun = "partly labelled image" if is_partial else "labelled image"
        data = f" on {counted(sum(pair.raw.samples for pair in training.pairs), noun)}"
    course = f"trained{data} for {counted(model.step, 'step')}{_start(model, contents)}"
    if contents.loaded_as:
        yield f"The model was loaded from the file {contents.loaded_as}, and had been {course} {_WHO_TRAINED_IT}."
    else:
        yield f"It was {course}." if training else f"It was {course} {_WHO_TRAINED_IT}."
    yield (
        f"Each step used {counted(options.batch * options.accumulate, 'patch', 'patches')} of "
        f"{format_shape(options.patch)} {_elements(settings.ndim)}, a {_LOSSES[settings.targets.loss]} loss and the "
        f"optimiser {_OPTIMISERS[options.optimiser]} at a peak learning rate of {options.learning_rate:g}."
    )
    if changes := _augmentations(settings.augment):
        yield f"Patches were augmented by random {_listing(changes)}."


def _start(model: ModelInfo, contents: ReportContents) -> str:
    if not model.started_from:
        # Only of the project's own training is the beginning known.
        return ", starting from random weights" if contents.training else ""
    origin = _GENERAL if model.started_from_general else "an earlier model"
    if contents.fine_tuned_from:
        origin = f"a model that was loaded from the file {contents.fine_tuned_from} {_WHO_TRAINED_IT}"
    fixed = ", whose encoder was kept fixed" if model.settings.training.freeze_encoder else ""
    return f", starting from the weights of {origin}{fixed}"


def _augmentations(augment: AugmentSettings) -> list[str]:
    names = [name for name in _AUGMENTATIONS if getattr(augment, name) and getattr(augment, f"{name}_strength")]
    return [_AUGMENTATIONS[name] for name in names if augment.warped_share or name not in _WARPS]


def _watershed(settings: Settings, ndim: int) -> Iterator[str]:
    options, data = settings.segment, settings.data
    region = "The image" if data.objects_fill else f"The foreground (probability above {options.foreground:g})"
    seeds = "maxima of the distance from the boundaries"
    if options.seeds == "mutex":
        seeds = "segments of a mutex watershed (Wolf et al. 2018)"
    planes = ", plane by plane," if ndim == 3 and settings.has_flat_fragments else ""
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
        treatment = "joined to a neighbour" if data.objects_fill else "removed"
        yield f"Objects of fewer than {options.min_size:,} {_elements(ndim)} were {treatment}."


def _review(corrected: Corrected) -> Iterator[str]:
    actions = {Verdict.CORRECTED: "corrected or added", Verdict.DELETED: "deleted", Verdict.CONFIRMED: "confirmed"}
    owners = set(corrected.owners.tolist())
    counts = {action: len(owners.intersection(corrected.with_verdict(verdict))) for verdict, action in actions.items()}
    done = [f"{counted(n, 'object was', 'objects were')} {action}" for action, n in counts.items() if n]
    if done:
        yield f"On review, {_listing(done)}."
    if owners.intersection(corrected.with_verdict(Verdict.KEPT)):
        yield "Holes in objects were filled."
    filters, elements = corrected.filters, _elements(corrected.ndim)
    rules = {
        f"had fewer than {filters.smallest:,} {elements}": filters.smallest,
        f"had more than {filters.largest or 0:,} {elements}": filters.largest,
        "touched the border of the image": filters.at_border,
    }
    if reasons := [rule for rule, is_used in rules.items() if is_used]:
        yield f"Objects were excluded if they {' or '.join(reasons)} ({corrected.filtered:,} in all)."


def _measuring(contents: ReportContents) -> Iterator[str]:
    frame = contents.table.sums.frame
    ndim = len(frame.voxel_size)
    scale = f"in {_elements(ndim)}"
    if contents.table.unit != "pixel":
        size = format_shape(float(f"{step:.4g}") for step in frame.voxel_size)
        scale = f"with {_elements(ndim)} of {size} {UNIT_SYMBOLS.get(frame.unit or '', '[state the unit]')}"
    yield (
        f"{counted(len(contents.table.rows), 'object was', 'objects were')} measured {scale}; "
        f"{'perimeters' if ndim == 2 else 'surfaces'} were estimated by Crofton's formula in {(3**ndim - 1) // 2} "
        "directions (Lehmann and Legland 2012)."
    )
    if contents.table.sums.images:
        yield "Intensities are the stored values, without background subtraction."
    if "class" in contents.table.rows:
        yield "Classes were assigned by a linear classifier of network features, taught by selected examples."
    if contents.matches:
        scores = contents.matches.scores
        yield (
            f"Against {counted(scores.objects, 'reference object')}, the average precision at an intersection over "
            f"union of 0.5 was {scores.ap50:.2f}, and the variation of information (Meilă 2007) {scores.voi:.2f} bits."
        )


def _elements(ndim: int) -> str:
    return "pixels" if ndim == 2 else "voxels"


def _listing(words: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))
