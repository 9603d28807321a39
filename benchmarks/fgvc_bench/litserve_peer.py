"""The peer: LitServe with Pillow and torchvision, set up as their documentation shows.

It is given raw bodies, which spares it the parsing of forms.
"""

import io
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import litserve
import torch
from fastapi import Body
from PIL import Image, ImageOps
from torchvision import transforms

from fgvc.answers import DEFAULT_TOP_K
from fgvc.files import Record
from fgvc.framing import Preprocessing
from fgvc.machine import usable_cores

Engine = Literal["pytorch", "onnxruntime", "nothing"]


class Peer(Record):
    engine: Engine
    model: Path  # a run for PyTorch, a file for ONNX Runtime
    labels: tuple[str, ...]
    preprocessing: Preprocessing
    mean: tuple[float, ...]
    std: tuple[float, ...]
    draft: bool = False  # Pillow shrinks a JPEG while it decodes
    workers: int = 1
    batch: int = 1

    def transform(self) -> Callable[[bytes], torch.Tensor]:
        size = self.preprocessing.size
        side = round(size / self.preprocessing.crop_fraction)
        steps = transforms.Compose(
            [
                transforms.Resize(side if self.preprocessing.resize == "crop" else (side, side)),
                transforms.CenterCrop(size),
                transforms.ToTensor(),
                transforms.Normalize(self.mean, self.std),
            ]
        )

        def prepare(content: bytes) -> torch.Tensor:
            image = Image.open(io.BytesIO(content))
            if self.draft:
                image.draft("RGB", (side, side))
            ImageOps.exif_transpose(image, in_place=True)
            tensor: torch.Tensor = steps(image.convert("RGB"))
            return tensor

        return prepare


class _Api(litserve.LitAPI):  # type: ignore[misc]
    def __init__(self, peer: Peer) -> None:
        # With no timeout, its batching loop would spin.
        super().__init__(peer.batch, 0.002 if peer.batch > 1 else 0, api_path="/classify")
        self.peer = peer

    def setup(self, device: str) -> None:
        threads = max(1, usable_cores() // self.peer.workers)
        self.prepare = self.peer.transform()
        self.model: Callable[[torch.Tensor], torch.Tensor]
        # Two thread pools would only compete for the cores.
        torch.set_num_threads(threads if self.peer.engine == "pytorch" else 1)
        if self.peer.engine == "pytorch":
            from fgvc_train.run import Run

            module = Run.open(self.peer.model).load_model().deploy().eval()
            module.to(memory_format=torch.channels_last)
            self.model = lambda x: module(x.to(memory_format=torch.channels_last))["logits"]
        elif self.peer.engine == "onnxruntime":
            import onnxruntime

            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = threads
            run = onnxruntime.InferenceSession(self.peer.model, options).run
            self.model = lambda x: torch.from_numpy(run(["logits"], {"image": x.numpy()})[0])
        else:
            self.model = lambda x: x[:, :, x.shape[2] // 2, x.shape[2] // 2]

    def decode_request(self, request: Annotated[bytes, Body()]) -> torch.Tensor:
        return self.prepare(request)

    @torch.inference_mode()
    def predict(self, images: torch.Tensor) -> torch.Tensor:
        if self.peer.batch == 1:
            return self.model(images[None]).softmax(1)[0]
        return self.model(images).softmax(1)

    def encode_response(self, output: torch.Tensor) -> dict[str, Any]:
        top = output.topk(min(DEFAULT_TOP_K, len(output)))
        predictions = [
            {"label": self.peer.labels[index], "index": index, "probability": probability}
            for probability, index in zip(top.values.tolist(), top.indices.tolist(), strict=True)
        ]
        fixed = {"model": "peer", "version": "", "stage": "full", "regions": []}
        return fixed | {"predictions": predictions}


if __name__ == "__main__":
    settings = Peer.model_validate_json(Path(sys.argv[1]).read_bytes())
    server = litserve.LitServer(
        _Api(settings), "cpu", workers_per_device=settings.workers, timeout=False, fast_queue=True
    )
    server.run("127.0.0.1", int(sys.argv[2]), log_level="error", generate_client_file=False)
