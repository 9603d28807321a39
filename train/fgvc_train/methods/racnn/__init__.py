"""RA-CNN: Fu et al., "Look Closer to See Better: Recurrent Attention Convolutional Neural Network
for Fine-grained Image Recognition", CVPR 2017.

Three classifiers see the photo, a square within it, and a square within that. The nets that propose
the squares need no boxes: they first imitate the class activation map, then learn to make each
scale surer of the true class than the one before. Squares are cut by bilinear sampling rather than
by slicing, so that the whole chain exports as one graph.
"""

from fgvc_train.methods.racnn.method import RaCnn

__all__ = ["RaCnn"]
