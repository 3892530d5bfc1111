"""A weight store that can be made to fail, and weights to put in it."""

import torch


class Killed(BaseException):
    """Stands for the death of the process, so nothing may catch it."""


class MemoryWeightStore:
    def __init__(self):
        self.objects = {}
        self.before = lambda action, name: None

    def put(self, name, data):
        self.before("put", name)
        self.objects[name] = bytes(data)

    def get(self, name):
        self.before("get", name)
        return self.objects.get(name)

    def delete(self, name):
        self.before("delete", name)
        self.objects.pop(name, None)

    def list(self, prefix=""):
        return sorted(name for name in self.objects if name.startswith(prefix))

    def fail_at_write(self, number, error):
        """Counts puts and deletes from 0, and fails once."""
        writes = iter(range(10**9))

        def before(action, _name):
            if action != "get" and next(writes) == number:
                raise error

        self.before = before


def weights(version, seed=0, part=0):
    """From one version to the next, one in fifty of the numbers changes a little."""
    generator = torch.Generator().manual_seed(1000 * seed + part)
    tensors = {
        f"matrix{part}": torch.randn(40, 50, generator=generator).bfloat16(),
        f"norm{part}": torch.randn(101, generator=generator),
    }
    for _ in range(version):
        for tensor in tensors.values():
            tensor *= 1 + 0.02 * (torch.rand(tensor.shape, generator=generator) < 0.02)
    return tensors


def bits(tensors):
    """An oracle that tells -0.0 from 0.0, and one NaN from another."""
    return {
        name: (tensor.dtype, tensor.shape, bytes(_plain(tensor).view(torch.uint8).tolist()))
        for name, tensor in tensors.items()
    }


def _plain(tensor):
    return tensor.detach().reshape(-1).clone(memory_format=torch.contiguous_format)
