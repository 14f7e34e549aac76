"""The weights that `init_from` names."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor

from detfit.models.build import InitialWeights
from detfit.models.pretrained import read_tensor_file, state_dict_in
from detfit.runs.checkpoints import Checkpoint, is_detfit
from detfit.runs.mirror import local_copy


@dataclass(frozen=True)
class Origin:
    label: str
    tensors: dict[str, Tensor]
    checkpoint: Checkpoint | None  # None for a bare file of weights

    @classmethod
    def read(cls, location: str | None) -> Self | None:
        if location is None:
            return None
        path, label = local_copy(location), f"init_from={location}"
        content = read_tensor_file(path)
        if not is_detfit(content):
            return cls(label, state_dict_in(content, path), None)
        checkpoint = Checkpoint.parse(content, path)
        return cls(label, checkpoint.validated_weights, checkpoint)

    def training_images(self) -> list[str]:
        return (self.checkpoint.training_images() if self.checkpoint else None) or []

    def weights(self, classes: list[str], published: list[str] | None) -> InitialWeights:
        """A bare file names no classes. Its heads are taken for the dataset's, or else for the pretrained model's."""
        if self.checkpoint:
            return InitialWeights(self.label, self.tensors, self.checkpoint.spec.classes)
        is_published = published is not None and len(published) != len(classes)
        return InitialWeights(self.label, self.tensors, published if is_published else None)
