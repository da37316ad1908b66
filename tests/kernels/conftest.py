import pytest
import torch

import checksame_kernels as ck


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device("cuda", 0) if request.param == "cuda" else torch.device("cpu")


@pytest.fixture(params=["sm80", "sm90"])
def family(request, device):
    if request.param == "sm90" and device.type == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    return request.param


@pytest.fixture
def table_of():
    """Builds a table from (queries, keys) pairs. Requests take consecutive pages from `first_page` on."""

    def build(*requests, page_size=16, first_page=0):
        queries, keys = torch.tensor(requests, dtype=torch.int64).reshape(-1, 2).T
        pages = (keys + page_size - 1) // page_size
        blocks = (
            first_page + (pages.cumsum(0) - pages)[:, None] + torch.arange(max(pages.tolist(), default=0))
        )
        return ck.PageTable.from_block_table(blocks, keys, queries, page_size)

    return build
