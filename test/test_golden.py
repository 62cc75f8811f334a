"""Stored frames and bags must decode identically in every release. These tests need no ROS."""

import golden
import pytest
from torch_devices import TORCH_DEVICES

from octattention_ros import codec
from octattention_ros.backends.selection import create_torch_model
from octattention_ros.models.weights import load_weights

# A retrained model gets a new file and a new line here.
MODEL_IDS = {
    "fast_format1": "6ea3fa9b48f9",
    "best_format1": "127787025232",
    "paper": "f3c97dd89c9a",
}


def decode_digests(name, decoder):
    return [golden.compute_cloud_digest(decoder.decode(data)) for data in golden.read_frames(name)]


@pytest.mark.parametrize("name", golden.CASES)
def test_golden_stream_decodes_to_pinned_clouds(name):
    assert decode_digests(name, codec.Decoder(device="cpu")) == list(
        golden.read_index()[name].values()
    )


@pytest.mark.parametrize(
    "name", [*(name for name in golden.CASES if "inter" in name), "best_surface", "paper_ordered"]
)
@pytest.mark.parametrize("device", TORCH_DEVICES)
def test_torch_backend_decodes_golden_streams(name, device):
    decoder = codec.Decoder(model=codec.info(golden.read_frames(name)[0]).model, device="cpu")
    decoder.model = create_torch_model(decoder.model.weights, device)
    assert decode_digests(name, decoder) == list(golden.read_index()[name].values())


@pytest.mark.parametrize("name", golden.CASES)
def test_golden_stream_matches_its_case_settings(name):
    frames, settings = list(map(codec.info, golden.read_frames(name))), golden.CASES[name][1]
    assert {frame.model for frame in frames} == {settings.get("model", golden.DEFAULT_MODEL)}
    assert (frames[-1].layout.beam_points > 0) == (settings.get("lattice") == "beam")
    assert (frames[-1].reference is not None) == ("keyframe_interval" in settings)


def test_shipped_weights_have_pinned_model_ids():
    assert {name: load_weights(name).id.hex() for name in MODEL_IDS} == MODEL_IDS


def test_golden_bag_decodes_to_pinned_clouds(tmp_path):
    from octattention_ros import bags

    expected_digests = list(golden.read_index()["fast_beam_inter"].values())
    bags.decompress(golden.GOLDEN_DIRECTORY / "bag", tmp_path / "restored")
    for bag in (golden.GOLDEN_DIRECTORY / "bag", tmp_path / "restored"):
        assert [
            golden.compute_cloud_digest(sweep.points) for sweep in bags.clouds(bag)
        ] == expected_digests
