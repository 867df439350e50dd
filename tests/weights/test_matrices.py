"""How a module's tensors are told apart and read, before any device holds them."""

import numpy as np
import pytest

from tests.layers.devices import loader_of
from tests.models import formats
from tpullm import CheckpointError
from tpullm.weights.matrices import joint_order, read_matrix

MATRIX = np.random.default_rng(0).standard_normal((16, 64), np.float32)
DESC_ACT, ENCODE = formats.gptq(desc_act=True)


def read(tmp_path, scheme, parts, **options):
    loader = loader_of(tmp_path, {f"proj.{name}": part for name, part in parts.items()}, scheme=scheme)
    matrix = read_matrix(loader / "proj", *MATRIX.shape, **options)
    assert loader.tensors.unread == []
    return matrix


def values(matrix):
    codes = np.stack([matrix.weight & 15, matrix.weight >> 4], axis=-1).reshape(*matrix.scale.shape, -1)
    zero = 8.0 if matrix.zero is None else matrix.zero[..., None].astype(float)
    columns = ((codes - zero) * matrix.scale[..., None]).reshape(MATRIX.shape)
    return columns if matrix.order is None else columns[:, np.argsort(matrix.order)]


@pytest.mark.parametrize("scheme", [formats.compressed(), formats.packed()[0], DESC_ACT])
def test_floats_are_read_as_floats_though_the_config_does_not_ignore_them(tmp_path, scheme):
    matrix = read(tmp_path, scheme | {"ignore": ["the.modules.own.name"]}, {"weight": MATRIX})
    np.testing.assert_array_equal(matrix.weight, MATRIX)


@pytest.mark.parametrize("ignore", [[], ["proj"]])
def test_the_tensors_say_which_group_a_module_is_in(tmp_path, ignore):
    (scheme, _), (other, encode) = formats.packed(), formats.packed(group_size=16, symmetric=False)
    scheme["config_groups"]["other"] = other["config_groups"]["group_0"] | {"targets": ["another.name"]}
    parts, meant = encode(MATRIX)
    np.testing.assert_array_equal(values(read(tmp_path, scheme | {"ignore": ignore}, parts)), meant)


def test_a_name_outranks_a_regex_and_that_a_class_where_the_tensors_are_alike(tmp_path):
    parts = formats.int8_channel(MATRIX)[0]
    rounded, plain = (formats.compressed(on, type="int")["config_groups"]["group_0"] for on in (True, False))
    for winner, loser in (("proj", "re:pr"), ("re:pr", "Linear")):
        for first, second in ((rounded, plain), (plain, rounded)):
            groups = {"a": second | {"targets": [loser]}, "b": first | {"targets": [winner]}}
            matrix = read(tmp_path, formats.compressed() | {"config_groups": groups}, parts)
            assert (matrix.bits, matrix.int8_activations) == (8, first is rounded)


def test_a_gptq_zero_of_0_spoils_neither_itself_nor_its_neighbours(tmp_path):
    matrix = MATRIX.copy()
    matrix[2], matrix[5] = np.abs(matrix[2]), -np.abs(matrix[5])
    parts, meant = ENCODE(matrix)
    found = read(tmp_path, DESC_ACT, parts)
    assert (found.zero[2] == 0).all() and (found.zero[5] == 15).all()
    np.testing.assert_array_equal(values(found), meant)


def test_g_idx_counts_whatever_the_config_says(tmp_path):
    parts, meant = ENCODE(MATRIX)
    np.testing.assert_array_equal(values(read(tmp_path, DESC_ACT | {"desc_act": False}, parts)), meant)
    assert read(tmp_path, DESC_ACT, ENCODE(MATRIX, 0)[0]).order is None


def test_autogptqs_bias_of_zeros_is_dropped(tmp_path):
    parts = ENCODE(MATRIX)[0] | {"bias": np.zeros(16, np.float16)}
    assert read(tmp_path, DESC_ACT, parts).bias is None
    assert read(tmp_path, DESC_ACT, parts, bias=True).bias.shape == (16,)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("g_idx", None, "has no tensor 'proj.g_idx'"),
        (
            "g_idx",
            np.arange(64, dtype=np.int32) // 40,
            "'proj.g_idx' does not put the inputs into groups of 32",
        ),
        ("scales", np.ones((4, 16), np.float16), r"'proj.scales' .* has shape \(4, 16\)"),
        ("scales", None, "has no tensor 'proj.scales'"),
        ("bias", np.ones(16, np.float16), "proj has a bias"),
    ],
)
def test_names_a_wrong_tensor(tmp_path, name, tensor, message):
    parts = {key: part for key, part in (ENCODE(MATRIX)[0] | {name: tensor}).items() if part is not None}
    with pytest.raises(CheckpointError, match=message):
        read(tmp_path, DESC_ACT, parts)


def test_matrices_that_run_as_one_need_one_order(tmp_path):
    parts = [read(tmp_path / str(seed), DESC_ACT, ENCODE(MATRIX, seed)[0]) for seed in (1, 2)]
    with pytest.raises(CheckpointError, match="attention run as one, but their g_idx"):
        joint_order(loader_of(tmp_path, {}) / "attention", parts, stacked=False)
