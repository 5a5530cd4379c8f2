"""Similarity of rows to class centres."""

from torch import Tensor, nn

from pdavi_fast.ops import checks, js_divergence
from pdavi_fast.reference import LN2


class CenterSimilarity(nn.Module):
    """1 - JS(row, centre) / ln 2, in [0, 1]: from (n, d) to (n, classes).

    Args:
        centers: (classes, d). An `nn.Parameter` is learned; any other tensor is copied into a buffer.
        from_logits: softmax rows and centres first. If false, they are taken as probabilities.

    Example:
        >>> CenterSimilarity(torch.randn(31, 256))(torch.randn(72, 256)).shape
        torch.Size([72, 31])
    """

    def __init__(self, centers: Tensor, from_logits: bool = True) -> None:
        super().__init__()
        checks.check_matrix("centers", centers)
        self.centers = centers if isinstance(centers, nn.Parameter) else nn.Buffer(centers.detach().clone())
        self.from_logits = from_logits

    def forward(self, x: Tensor) -> Tensor:
        return 1 - js_divergence(x, self.centers, from_logits=self.from_logits) / LN2

    def extra_repr(self) -> str:
        return f"classes={self.centers.shape[0]}, width={self.centers.shape[1]}, from_logits={self.from_logits}"
