"""What a process imports at run time. `./run lint` checks the static import rules."""

import subprocess
import sys

import pytest

from octattention_ros.subprocesses import run_module


def list_imported_modules(program, working_directory):
    """Run `program` in a new process, and return the names of the modules that it imported."""
    command = [sys.executable, "-c", f"{program}\nimport sys; print(*sys.modules)"]
    return subprocess.check_output(command, text=True, cwd=working_directory).split()


def test_cpu_coding_imports_neither_torch_nor_ros(tmp_path):
    program = """
import numpy
from octattention_ros import codec
codec.decode(codec.encode(numpy.eye(3), device="cpu"), device="cpu")
"""
    module_names = list_imported_modules(program, tmp_path)
    assert "octattention_ros.codec.encoder" in module_names
    assert not {"torch", "rclpy"}.intersection(module_names)


def test_decoder_warmup_and_backend_verification_import_no_encoder(tmp_path):
    program = """
from octattention_ros import codec
from octattention_ros.codec.kernel_warmup import warm_up_decoder_kernels
from octattention_ros.codec.device_measurement import verify_backend
warm_up_decoder_kernels()
model = codec.Decoder(device="cpu").model
verify_backend(model, model)
"""
    encoder_packages = {
        f"octattention_ros.{name}" for name in ("codec.encoder", "sensors", "registration")
    }
    assert not encoder_packages.intersection(list_imported_modules(program, tmp_path))


@pytest.mark.skipif(sys.version_info < (3, 11), reason="Python 3.10 has no safe path option")
def test_subprocess_ignores_modules_in_working_directory(tmp_path):
    (tmp_path / "numpy.py").write_text("raise SystemExit(9)")
    process = run_module("octattention_ros.cli", "--help", cwd=tmp_path, capture_output=True)
    assert (process.returncode, process.stdout[:6]) == (0, b"usage:")
