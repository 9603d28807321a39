"""Deep LAC: Lin et al., "Deep LAC: Deep Localization, Alignment and Classification for
Fine-grained Recognition", CVPR 2015.

A localiser finds each part, a search turns, scales and shifts its crop until it is most like a
stored template, and a classifier reads the aligned crop. A valve lets the classifier's loss reach
the localiser past the search. Unlike the paper, we need no box at test time, share one localiser
between the parts, search few and coarse poses so that the search fits in the graph, and end with a
linear layer rather than an SVM.
"""

from fgvc_train.methods.deeplac.method import DeepLac

__all__ = ["DeepLac"]
