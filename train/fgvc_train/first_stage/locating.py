"""Finding each photo's subject before training, so that the model learns from what it is served.

The search is the one that serving runs. The glance that it runs on here is the untrained backbone.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from fgvc._support.machine import usable_cores
from fgvc._support.parallel import chunks, map_ahead
from fgvc._support.progress import progress_bar
from fgvc.bundle.agreement import Outputs
from fgvc.images import Picture
from fgvc.images.framing import Box, Frame, tiles
from fgvc.images.overview import Overview
from fgvc.runtimes.base import rows
from fgvc.subject import Search
from fgvc_train.backbones import Backbone, Normalise
from fgvc_train.config import RunConfig
from fgvc_train.data import Photo, PhotoSet
from fgvc_train.data.photos import class_numbers
from fgvc_train.engine.device import Device
from fgvc_train.first_stage.glance import glance_backbone, sample_of
from fgvc_train.first_stage.subject_head import Examples, SubjectHead, fit_subject_head

_BATCH = 16


@torch.no_grad()
def with_subjects(
    photos: PhotoSet, config: RunConfig, backbone: Backbone, device: Device
) -> PhotoSet:
    locator = _Locator(photos, config, glance_backbone(backbone), device)
    wanted = [photo for photo in photos.photos if photo.split != "test"]
    training = photos.split("train")
    with device.autocast():
        locator.fit([training[index] for index in sample_of(photos)])
        found = {photo.path: box for photo, box in zip(wanted, locator.find(wanted), strict=True)}
    located = (
        photo.model_copy(update={"subject": found.get(photo.path)}) for photo in photos.photos
    )
    return photos.holding(located)


class _Locator:
    def __init__(
        self, photos: PhotoSet, config: RunConfig, backbone: Backbone, device: Device
    ) -> None:
        self._photos, self._config, self._place = photos, config, device.place
        self._normalise = Normalise(backbone).to(device.place)
        self._backbone = backbone.eval().to(device.place)
        self._head = SubjectHead(backbone.last_shape.channels).to(device.place)

    def fit(self, sample: Sequence[Photo]) -> None:
        """Of a long photo, on the tile that looks most like the other photos of its class."""
        pictures = [
            self._cut(overview, tiles(overview.bounds))
            for overview in self._overviews(sample, "Learning the subject")
        ]
        flat = chunks((picture for own in pictures for picture in own), _BATCH)
        pooled = [self._backbone.pool(self._backbone(self._images(batch))) for batch in flat]
        vectors = torch.cat(pooled).split([len(own) for own in pictures])
        means = torch.stack([own.mean(0) for own in vectors])
        centre = means.mean(0)
        labels = torch.tensor(class_numbers(sample, self._config.labels), device=self._place)
        sums = means.new_zeros(len(self._config.labels), len(centre))
        # Each photo's class, as the others of that class show it.
        heads = sums.index_add(0, labels, means - centre)[labels] - (means - centre)
        best = [
            own[int((tile_vectors * head).sum(1).argmax())]
            for own, tile_vectors, head in zip(pictures, vectors, heads, strict=True)
        ]
        batches = zip(chunks(best, _BATCH), heads.split(_BATCH), strict=True)
        examples = (Examples(self._images(batch), own) for batch, own in batches)
        fit_subject_head(self._head, self._backbone, examples)

    def find(self, photos: Sequence[Photo]) -> Iterator[Box]:
        """In 0..1 over each photo."""
        for overviews in chunks(self._overviews(photos, "Finding the subjects"), _BATCH):
            found: dict[int, Box] = {}
            searches = {index: Search.of(photo.bounds) for index, photo in enumerate(overviews)}
            while searches:
                pictures = [
                    p for i, s in searches.items() for p in self._cut(overviews[i], s.boxes)
                ]
                maps = (own for batch in chunks(pictures, _BATCH) for own in self._maps(batch))
                for index, search in list(searches.items()):
                    result = search.after([next(maps) for _ in search.boxes])
                    if isinstance(result, Search):
                        searches[index] = result
                    else:
                        found[index] = result.focus.shares_of(searches.pop(index).bounds)
            yield from (found[index] for index in range(len(overviews)))

    def _overviews(self, photos: Sequence[Photo], description: str) -> Iterator[Overview]:
        cache = self._config.cache

        def overview(photo: Photo) -> Overview:
            return Overview.of(cache.source(self._photos, photo), self._backbone.size, None, None)

        with progress_bar() as bar:
            tracked = bar.track(photos, description=description)
            yield from map_ahead(overview, tracked, usable_cores(), _BATCH)

    def _cut(self, overview: Overview, boxes: Sequence[Box]) -> list[Picture]:
        size = self._backbone.size
        return overview.cut([Frame(box, size, size) for box in boxes], None)

    def _images(self, pictures: Sequence[Picture]) -> Tensor:
        pixels = torch.from_numpy(np.stack([picture.pixels for picture in pictures]))
        images: Tensor = self._normalise(pixels.to(self._place))
        return images

    def _maps(self, pictures: Sequence[Picture]) -> Iterator[Outputs]:
        maps = self._head(self._backbone(self._images(pictures)))
        return rows({name: values.float().cpu().numpy() for name, values in maps.items()})
