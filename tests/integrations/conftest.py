import pytest
import torch

from tests.integrations.reference import Reference, write_job
from tests.integrations.trl_support import save_model


@pytest.fixture(scope="package", autouse=True)
def one_thread():
    """On tiny tensors and a busy machine, torch's threads spend most of their time waiting for each other."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="package")
def reference(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reference")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HEADRACE_CACHE", str(folder / "cache"))
        return Reference(write_job(folder))


@pytest.fixture(scope="package")
def model_folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))
