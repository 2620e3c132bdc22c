from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from affseg.errors import InputError
from affseg.settings import layout
from affseg.settings.defaults import DataFacts, choose_settings, resume_settings

FLAT = DataFacts((512, 512), (1.0, 1.0), False, (24.0, 24.0), 200, 50, objects_fill=False, single_planes=False)
THICK = replace(FLAT, shape=(30, 512, 512), voxel_size=(40.0, 4.0, 4.0), calibrated=True, object_size=(4, 40, 40))


@given(
    shape=st.tuples(st.integers(2, 300), st.integers(5, 5000), st.integers(5, 5000)),
    ndim=st.integers(2, 3),
    spacing=st.floats(0.3, 30),
    diameter=st.floats(1, 900),
    flags=st.tuples(st.booleans(), st.booleans(), st.booleans()),
)
def test_any_data_gets_settings_that_fit_together(shape, ndim, spacing, diameter, flags):
    sizes = (max(diameter / spacing, 1), diameter, diameter)
    facts = DataFacts(shape[-ndim:], (spacing, 1.0, 1.0)[-ndim:], flags[0], sizes[-ndim:], 9, 9, *flags[1:])
    settings = choose_settings(facts, {})
    assert all(n % m == 0 for n, m in zip(settings.training.patch, layout.stride(settings.network), strict=True))
    assert settings.ndim == (2 if facts.single_planes else ndim)


def test_the_smallest_object_follows_smaller_labels_unless_it_was_chosen():
    trained = choose_settings(FLAT, {})
    sizes = [resume_settings(trained, replace(FLAT, small_object=n), {}).segment.min_size for n in (900, 100, 40)]
    assert sizes == [50, 50, 10]
    assert resume_settings(trained, replace(FLAT, small_object=40), {"segment.min_size": 70}).segment.min_size == 70


def test_larger_objects_get_a_wider_view_and_longer_offsets():
    small, large = (choose_settings(replace(FLAT, object_size=(n, n)), {}) for n in (8, 150))
    assert layout.field_of_view(small.network)[0] < 150 < layout.field_of_view(large.network)[0]
    assert min(min(large.offsets)) < min(min(small.offsets))
    assert small.targets.descriptor_sigma < large.targets.descriptor_sigma


def test_thick_planes_are_not_pooled_and_cubes_are():
    cubes = replace(THICK, voxel_size=(4.0, 4.0, 4.0), object_size=(40, 40, 40))
    assert layout.stride(choose_settings(THICK, {}).network)[0] == 1
    assert choose_settings(replace(THICK, voxel_size=(30.0, 6.0, 6.0)), {}).network.kernels[0] == (1, 3, 3)
    assert len(set(layout.stride(choose_settings(cubes, {}).network))) == 1


def test_the_defaults_make_way_for_a_choice():
    network = choose_settings(FLAT, {"network.depth": 5}).network
    assert (network.depth, len(network.kernels), len(network.pooling)) == (5, 5, 4)


def test_an_impossible_patch_is_refused_with_one_that_works():
    with pytest.raises(InputError, match=r"Set training\.patch to 56 x 56"):
        choose_settings(FLAT, {"training.patch": (50, 50)})


def test_a_trained_network_keeps_its_shape():
    trained = choose_settings(FLAT, {})
    assert resume_settings(trained, FLAT, {"training.batch": 7}).training.batch == 7
    with pytest.raises(InputError, match=r"network\.width"):
        resume_settings(trained, FLAT, {"network.width": 9})


def test_going_on_after_a_quick_start_augments_fully_unless_told_otherwise():
    quick = choose_settings(FLAT, {}, seconds=5)
    later = resume_settings(quick, FLAT, {"augment.blur": False}).augment
    assert (quick.augment.elastic, later.elastic, later.blur) == (False, True, False)


def test_the_weight_of_contacts_follows_when_objects_turn_out_to_fill_the_image():
    trained, filled = choose_settings(FLAT, {}), replace(FLAT, objects_fill=True)
    assert resume_settings(trained, filled, {}).targets == choose_settings(filled, {}).targets != trained.targets
    assert resume_settings(trained, filled, {"targets.contact_weight": 7}).targets.contact_weight == 7


def test_a_few_large_painted_objects_do_not_rule_out_small_ones():
    facts = replace(FLAT, small_object=1500, median_object=1600)
    assert choose_settings(facts, {}).segment.min_size == 375
    assert choose_settings(replace(facts, sparse=True), {}).segment.min_size == 100
