import json

import pytest
import torch
import yaml
from support import TINY

import barreleye
from barreleye import BarreleyeError

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a CUDA GPU"),
]


@pytest.mark.parametrize("settings", [{"model": "yolox-nano"}, {"model": "parking-n"}, {}])
def test_cuda_graphs_give_the_same_weights_and_no_synchronization(create_trainer, settings):
    weights = []
    for cuda_graphs in (False, True):
        options = {"optimizer.name": "sgd", "optimizer.learning_rate": 1e-5, "tuning": "pt-ft"}
        options |= {"prompt_optimizer.name": "sgd", "cuda_graphs": cuda_graphs}
        trainer = create_trainer(settings | options, "cuda")
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            for index, progress in enumerate((0, 0, 0.6)):
                trainer.state.progress = progress
                trainer.train_step(trainer.batches[index])
            weights.append({k: v.clone() for k, v in trainer.model.state_dict().items()})
            torch.cuda.set_sync_debug_mode("error")
            try:
                trainer.train_step(trainer.batches[3])
            finally:
                torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(*weights, rtol=0.02, atol=2e-3)


@pytest.mark.parametrize("precision", ["auto", "float16"])
def test_a_run_on_the_gpu_resumes_on_the_cpu(garage, tmp_path, precision):
    settings = TINY | {"precision": precision, "epochs": 8, "val_interval": 4}
    run = barreleye.train(garage, tmp_path / "run", set=settings, workers=2, device="cuda:0")
    assert yaml.safe_load((run / "recipe.yaml").read_text())["precision"].endswith("float16")
    settings = {"precision": "float32", "epochs": 9, "num_workers": 0}
    barreleye.train(garage, run, set=settings, resume=True, device="cpu")
    assert json.loads((run / "summary.json").read_text())["steps"] == 18


def test_out_of_memory_names_the_batch_option(garage, tmp_path):
    def allocate_a_petabyte(model, batch, outputs):
        return batch.images.new_empty(2**50).sum()

    with pytest.raises(BarreleyeError, match=r"Out of GPU memory.*--resume --batch 2"):
        barreleye.train(garage, tmp_path / "run", set=TINY, loss_terms={"x": allocate_a_petabyte})
