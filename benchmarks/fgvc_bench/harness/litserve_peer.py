"""The peer: LitServe with Pillow and torchvision, set up as their documentation shows.

It is given raw bodies, which spares it the parsing of forms.
"""

import io
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import litserve
import numpy as np
import torch
from fastapi import Body
from PIL import Image, ImageOps
from torchvision import io as codecs
from torchvision import transforms

from fgvc._support.files import Record
from fgvc._support.machine import usable_cores
from fgvc.answers import DEFAULT_TOP_K
from fgvc.images.framing import Preprocessing
from fgvc.runtimes.openvino import import_openvino

# `nvjpeg` is PyTorch too, with torchvision decoding and resizing on the device.
Engine = Literal["pytorch", "nvjpeg", "openvino", "onnxruntime", "nothing"]


class Peer(Record):
    engine: Engine
    model: Path  # a run for PyTorch, and else one of the bundle's own files
    labels: tuple[str, ...]
    preprocessing: Preprocessing
    mean: tuple[float, ...]
    std: tuple[float, ...]
    draft: bool = False  # Pillow shrinks a JPEG while it decodes
    device: Literal["cpu", "cuda"] = "cpu"
    precision: str | None = None  # OpenVINO's, where it is not left to choose
    workers: int = 1
    batch: int = 1

    @property
    def side(self) -> int:
        return round(self.preprocessing.size / self.preprocessing.crop_fraction)

    def framing(self) -> transforms.Compose:
        crops = self.preprocessing.resize == "crop"
        resize = transforms.Resize(self.side if crops else (self.side, self.side))
        return transforms.Compose([resize, transforms.CenterCrop(self.preprocessing.size)])

    def transform(self) -> Callable[[bytes], torch.Tensor]:
        """An upload -> the engine's input. A bundle's file normalises uint8 pixels itself."""
        if self.engine == "nvjpeg":
            return lambda content: torch.frombuffer(bytearray(content), dtype=torch.uint8)
        framing, normalise = self.framing(), transforms.Normalize(self.mean, self.std)
        to_tensor = transforms.ToTensor()

        def prepare(content: bytes) -> torch.Tensor:
            image = Image.open(io.BytesIO(content))
            if self.draft:
                image.draft("RGB", (self.side, self.side))
            ImageOps.exif_transpose(image, in_place=True)
            framed = framing(image.convert("RGB"))
            if self.engine in ("openvino", "onnxruntime"):
                return torch.from_numpy(np.array(framed))
            tensor: torch.Tensor = normalise(to_tensor(framed))
            return tensor

        return prepare

    def network(self, threads: int) -> Callable[[list[torch.Tensor]], torch.Tensor]:
        """Some of `transform`'s results -> their logits."""
        # Two thread pools would only compete for the cores.
        torch.set_num_threads(threads if self.engine == "pytorch" else 1)
        if self.engine == "nothing":
            centre = self.preprocessing.size // 2
            return lambda images: torch.stack(images)[:, :, centre, centre]
        if self.engine in ("pytorch", "nvjpeg"):
            return self._pytorch()
        run = self._openvino(threads) if self.engine == "openvino" else self._onnxruntime(threads)
        return lambda images: torch.from_numpy(run(torch.stack(images).numpy()))

    def _pytorch(self) -> Callable[[list[torch.Tensor]], torch.Tensor]:
        from fgvc_export.graph.modules import in_fp16
        from fgvc_train.run import Run

        module = Run.open(self.model).load_model().deploy().eval()
        module = in_fp16(module) if self.device == "cuda" else module
        module.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        framing, normalise = self.framing(), transforms.Normalize(self.mean, self.std)

        def run(inputs: list[torch.Tensor]) -> torch.Tensor:
            if self.engine == "nvjpeg":
                photos = codecs.decode_jpeg(inputs, codecs.ImageReadMode.RGB, self.device)
                images = normalise(torch.stack([framing(photo) for photo in photos]) / 255)
            else:
                images = torch.stack(inputs)
            logits: torch.Tensor = module(images.to(memory_format=torch.channels_last))["logits"]
            return logits.cpu()

        return run

    def _openvino(self, threads: int) -> Callable[[Any], Any]:
        core = import_openvino().Core()
        model, size = core.read_model(self.model), self.preprocessing.size
        if self.batch == 1:  # Fixed shapes are faster.
            model.reshape([1, size, size, 3])
        # Pinned, every worker would take the same cores.
        settings: dict[str, Any] = {"INFERENCE_NUM_THREADS": threads, "ENABLE_CPU_PINNING": False}
        settings |= {"INFERENCE_PRECISION_HINT": self.precision} if self.precision else {}
        compiled = core.compile_model(model, "CPU", settings)
        return lambda images: compiled(images)["logits"]

    def _onnxruntime(self, threads: int) -> Callable[[Any], Any]:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        session = onnxruntime.InferenceSession(self.model, options)
        return lambda images: session.run(["logits"], {"image": images})[0]


class _Api(litserve.LitAPI):  # type: ignore[misc]
    def __init__(self, peer: Peer) -> None:
        # With no timeout, its batching loop would spin.
        super().__init__(peer.batch, 0.002 if peer.batch > 1 else 0, api_path="/classify")
        self.peer = peer

    def setup(self, device: str) -> None:
        self.prepare = self.peer.transform()
        self.model = self.peer.network(max(1, usable_cores() // self.peer.workers))

    def decode_request(self, request: Annotated[bytes, Body()]) -> torch.Tensor:
        return self.prepare(request)

    def batch(self, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        return inputs  # Files differ in length, so they cannot be stacked.

    @torch.inference_mode()
    def predict(self, inputs: Any) -> torch.Tensor:
        if self.peer.batch == 1:
            return self.model([inputs]).softmax(1)[0]
        return self.model(inputs).softmax(1)

    def encode_response(self, output: torch.Tensor) -> dict[str, Any]:
        top = output.topk(min(DEFAULT_TOP_K, len(output)))
        predictions = [
            {"label": self.peer.labels[index], "index": index, "probability": probability}
            for probability, index in zip(top.values.tolist(), top.indices.tolist(), strict=True)
        ]
        fixed = {"model": "peer", "version": "", "variant": "fp32", "stage": "full", "regions": []}
        return fixed | {"predictions": predictions}


if __name__ == "__main__":
    settings = Peer.model_validate_json(Path(sys.argv[1]).read_bytes())
    server = litserve.LitServer(
        _Api(settings),
        settings.device,
        devices=1,
        workers_per_device=settings.workers,
        timeout=False,
        fast_queue=True,
    )
    server.run("127.0.0.1", int(sys.argv[2]), log_level="error", generate_client_file=False)
