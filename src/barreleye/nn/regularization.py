"""L2-SP regularization."""

from collections.abc import Collection

import torch
from torch import Tensor, nn

from barreleye.nn.validation import check_minimum, upcast


class L2SPRegularizer:
    """A penalty on the distance of a model's weights from their pretrained values.

        L = alpha / 2 * |w_S - w0_S|^2 + beta / 2 * |w_new|^2

    Equation 10 of "Fisheye Object Detection with Visual Prompting-Aided Fine-Tuning". S is the set
    of pretrained parameters, and w0 is their value when the regularizer is created.

    Args:
        model: the module to regularize. It may be moved to another device or dtype afterwards.
        pretrained_names: the keys of `model.named_parameters()` that are in S. By default, S is
            every parameter that the model has now; one that is added or reshaped later is new.

    Shape:
        calling it returns a scalar of at least 32 bits, to add to the loss

    Example:
        >>> model = nn.Linear(2, 1)
        >>> regularizer = L2SPRegularizer(model, alpha=0.1)
        >>> _ = model.weight.data.add_(1)
        >>> round(regularizer().item(), 3)
        0.1
    """

    def __init__(
        self,
        model: nn.Module,
        alpha: float = 0.1,
        beta: float = 0.01,
        pretrained_names: Collection[str] | None = None,
    ) -> None:
        check_minimum(0, alpha=alpha, beta=beta)
        parameters = dict(model.named_parameters())
        if not parameters:
            raise ValueError(f"model must have parameters, got {type(model).__name__} with none")
        # Buffers are accepted, so that the keys of a state dict can be passed.
        if unknown := set(pretrained_names or ()).difference(model.state_dict()):
            raise ValueError(f"pretrained_names has {min(unknown)!r}, which is not in the model")
        self.model, self.alpha, self.beta = model, alpha, beta
        self.reference_weights = {
            name: parameter.detach().clone()
            for name, parameter in parameters.items()
            if pretrained_names is None or name in pretrained_names
        }

    def __call__(self) -> Tensor:
        terms = []
        for name, parameter in self.model.named_parameters():
            [weight], reference = upcast(parameter), self.reference_weights.get(name)
            if reference is None or reference.shape != weight.shape:
                terms.append(self.beta * weight.square().sum())
            else:
                self.reference_weights[name] = reference = reference.to(parameter)
                terms.append(self.alpha * (weight - reference).square().sum())
        return torch.stack(terms).sum() / 2
