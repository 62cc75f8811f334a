"""Format 2 weights files: invalid ones are rejected, and those at the limits round-trip."""

import numpy as np
import pytest
import safetensors.numpy
from support import create_stationary_sweeps, create_sweep

from octattention_ros import codec
from octattention_ros.codec.verification import verify_reconstruction
from octattention_ros.models import octree_features, plane_features
from octattention_ros.models.plane_network import ACTIVATION_LIMIT, MAX_SUM, WEIGHT_LIMIT
from octattention_ros.models.weights import ModelWeights, load_weights

NETWORK_NAMES = list(load_weights("realtime").networks)


@pytest.fixture
def tensors():
    """The tensors of `realtime` as writable arrays, by their names in the file."""
    arrays = safetensors.numpy.load(load_weights("realtime").file_bytes)
    return {name: values.copy() for name, values in arrays.items()}


def parse_tensors(tensors):
    return ModelWeights.from_bytes(safetensors.numpy.save(tensors))


def set_hidden_widths(tensors, network_name, hidden_widths):
    """Replace the layers of `network_name` by zero layers of `hidden_widths`."""
    prefix = f"{network_name}.layer"
    layers = {name: tensors.pop(name) for name in list(tensors) if name.startswith(prefix)}
    output_count = len(layers[f"{prefix}{len(layers) // 2 - 1}_weight"])
    widths = [layers[f"{prefix}0_weight"].shape[1], *hidden_widths, output_count]
    for index, shape in enumerate(zip(widths[1:], widths, strict=False)):
        class_shape = () if index else layers[f"{prefix}0_bias"].shape[:1]
        tensors[f"{prefix}{index}_weight"] = np.zeros(shape, np.int16)
        tensors[f"{prefix}{index}_bias"] = np.zeros((*class_shape, shape[0]), np.int32)


@pytest.mark.parametrize("network_name", NETWORK_NAMES)
@pytest.mark.parametrize(
    ("tensor_name", "mutate", "cause"),
    [
        ("architecture", lambda values: values + 100, "architecture must be in"),
        ("architecture", lambda values: values ^ 2, "architecture must be in"),
        ("architecture", lambda values: values[:0], "architecture must be in"),
        ("architecture", lambda values: values.repeat(2), "architecture must be in"),
        ("architecture", lambda values: values.astype("f4"), "architecture must be int32"),
        ("layer0_weight", lambda values: values.astype("i4"), "layer0_weight must be int16"),
        ("layer0_weight", lambda values: values[:, 4:], "layer0_weight must be int16 of shape"),
        ("layer0_weight", np.ravel, "depth must be in 1..32, got 0"),
        ("layer0_bias", lambda values: values[1:], "layer0_bias must be int32 of shape"),
        ("layer1_bias", lambda values: values.astype("i8"), "layer1_bias must be int32"),
        ("layer1_weight", lambda values: np.full_like(values, 2048), "within ±2047, got 2048"),
        ("layer1_weight", lambda values: np.full_like(values, -(2**15)), "got 32768"),
        ("layer0_bias", lambda values: np.full_like(values, -(2**31)), "can reach"),
    ],
)
def test_invalid_tensor_is_rejected(tensors, network_name, tensor_name, mutate, cause):
    name = f"{network_name}.{tensor_name}"
    with pytest.raises(ValueError, match=cause):
        parse_tensors(tensors | {name: np.ascontiguousarray(mutate(tensors[name]))})


def test_each_tensor_is_required(tensors):
    for missing_name in tensors:
        with pytest.raises(ValueError, match=r"missing or unexpected|must be"):
            parse_tensors({name: tensors[name] for name in tensors if name != missing_name})


@pytest.mark.parametrize("name", ["beam.extra", "beam.upper_table", "cartesian_surface.extra"])
def test_unexpected_tensor_is_rejected(tensors, name):
    with pytest.raises(ValueError, match="unexpected"):
        parse_tensors(tensors | {name: np.zeros(1, np.int32)})


@pytest.mark.parametrize("network_name", ["attribute", "cartesian"])
@pytest.mark.parametrize(
    ("hidden_widths", "cause"),
    [
        ([], "depth must be in 1..32, got 0"),
        ([4] * 33, "depth must be in 1..32, got 33"),
        ([8, 6], "multiple of 4 up to 512, got 6"),
        ([516], "got 516"),
        ([0], "got 0"),
    ],
)
def test_invalid_network_size_is_rejected(tensors, network_name, hidden_widths, cause):
    set_hidden_widths(tensors, network_name, hidden_widths)
    with pytest.raises(ValueError, match=cause):
        parse_tensors(tensors)


@pytest.mark.parametrize(
    ("layer_name", "input_limit"),
    [
        ("beam.layer0", plane_features.FEATURE_LIMIT),
        ("beam.layer1", ACTIVATION_LIMIT),
        ("cartesian.layer0", octree_features.FEATURE_LIMIT),
        ("cartesian.upper", ACTIVATION_LIMIT),
    ],
)
def test_sum_limit_is_exact(tensors, layer_name, input_limit):
    weights, biases = tensors[f"{layer_name}_weight"], tensors[f"{layer_name}_bias"]
    weights[-1] = 0
    weights[-1, :2] = WEIGHT_LIMIT, -1
    biases[..., -1] = (WEIGHT_LIMIT + 1) * input_limit - MAX_SUM
    parse_tensors(tensors)
    biases.flat[-1] -= 1
    with pytest.raises(ValueError, match=f"{layer_name}_weight can reach {MAX_SUM + 1}"):
        parse_tensors(tensors)


@pytest.mark.parametrize("entry", [MAX_SUM + 1, -(2**31)])
def test_upper_table_entry_past_limit_is_rejected(tensors, entry):
    tensors["cartesian_inter.upper_table"][-1, -1] = entry
    with pytest.raises(ValueError, match=f"upper_table must lie within .*, got {abs(entry)}"):
        parse_tensors(tensors)


@pytest.mark.parametrize("geometry_mode", ["beam", "cartesian"])
@pytest.mark.parametrize("hidden_widths", [[4] * 32, [512, 512]], ids=["deepest", "widest"])
def test_weights_at_the_limits_round_trip(tensors, geometry_mode, hidden_widths, tmp_path):
    rng, model = np.random.default_rng(0), tmp_path / "m"
    for network_name in NETWORK_NAMES:
        set_hidden_widths(tensors, network_name, hidden_widths)
    for name, values in tensors.items():
        if name.endswith(("_bias", "_table")):
            values[:] = rng.choice([-MAX_SUM, MAX_SUM], values.shape)
        elif name.endswith("_weight"):
            values[:] = 0
    safetensors.numpy.save_file(tensors, model)
    encoder = codec.Encoder(model=model, lattice=geometry_mode, keyframe_interval=2)
    decoder = codec.Decoder(model=model)
    for points in [*create_stationary_sweeps(2, 8, 160), create_sweep("ouster", 8, 160)]:
        verify_reconstruction(points, decoder.decode(data := encoder.encode(points)), 0.02)
    with pytest.raises(codec.DecodeError, match=load_weights(model).id.hex()):
        codec.decode(data)
