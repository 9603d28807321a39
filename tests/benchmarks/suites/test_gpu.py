import pytest
import torch

from fgvc.errors import FgvcError
from fgvc_bench.suites.gpu import check_gpu
from tests.support import BACKBONE


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_the_gpu_benchmark_names_what_is_missing(tmp_path):
    with pytest.raises(FgvcError, match=r"NVIDIA driver|\[gpu\]"):
        check_gpu(tmp_path, BACKBONE, 64, 1)
