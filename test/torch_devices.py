"""The torch devices that tests run on. Without a GPU, the CUDA cases are skipped."""

import pytest

from octattention_ros.backends.selection import diagnose_cuda

_SKIP_REASON = diagnose_cuda()
requires_cuda = pytest.mark.skipif(bool(_SKIP_REASON), reason=f"needs CUDA: {_SKIP_REASON}")
TORCH_DEVICES = ["cpu", pytest.param("cuda", marks=requires_cuda)]
