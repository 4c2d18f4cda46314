"""Plans are counted with CPU autocast. This holds every preset to the same sizes under CUDA's."""

import copy

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from onecard.config.files import presets
from onecard.engine.planning import workload_of
from onecard.memory.counter import Counter
from onecard.memory.dropout import KeyedDropout
from onecard.step_types import map_tensors
from tests.helpers import task_for


def forward_on(device, workload):
    """The loss of a replica, and the bytes that its forward pass reads and writes."""

    def fake(tensor):
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=device)

    samples = max(2, workload.largest_replica)
    inputs, mode = workload.inputs(samples), FakeTensorMode(allow_non_fake_inputs=True)
    with mode:
        stand_ins = {
            id(each): torch.nn.Parameter(fake(each), each.requires_grad) for each in workload.model.parameters()
        }
        stand_ins |= {id(each): fake(each) for each in workload.model.buffers()}
    model = copy.deepcopy(workload.model, stand_ins)
    # torch.autocast switches itself off without a GPU, and backward needs a real one.
    dtype = torch.get_autocast_dtype(device)
    torch.set_autocast_dtype(device, torch.float16)
    torch.set_autocast_enabled(device, True)
    try:
        with mode, torch.no_grad():
            inputs, totals = map_tensors(fake, inputs), {name: fake(torch.ones(())) for name in workload.totals}
            with Counter() as counter, KeyedDropout(model, torch.empty(samples, dtype=torch.int64)).active():
                loss = workload.updates(model)[-1].loss(model, inputs, totals)["loss"]
    finally:
        torch.set_autocast_enabled(device, False)
        torch.set_autocast_dtype(device, dtype)
        torch.clear_autocast_cache()
    return loss, counter.work.traffic


@pytest.mark.skipif(torch.version.cuda is None, reason="fake CUDA tensors need a CUDA build of torch")
@pytest.mark.parametrize("preset", presets())
def test_cuda_autocast_makes_the_tensors_that_are_counted(preset):
    task = task_for(preset)
    workload = workload_of(task, task.build_model())
    (_, expected), (loss, traffic) = forward_on("cpu", workload), forward_on("cuda", workload)
    assert (loss.device.type, loss.dtype) == ("cuda", torch.float32)
    assert traffic == pytest.approx(expected, rel=0.01)
