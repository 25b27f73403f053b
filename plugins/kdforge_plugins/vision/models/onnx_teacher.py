"""An ONNX file as the teacher, for when that is all there is of a model."""

import hashlib
import json
import math
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import TypeAdapter
from torch import Tensor

from kdforge import ModelContext, Outputs, Teacher, UserError, grouped_options, require, suggest
from kdforge_plugins.classify.classifier import Classifier
from kdforge_plugins.classify.teacher import AdaptOptions, ClassifierTeacher
from kdforge_plugins.vision.images.input_spec import ImageSpec
from kdforge_plugins.vision.models import tracing
from kdforge_plugins.vision.models.family import Preprocessing

_TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(uint8)": np.uint8}


class OnnxModel(Classifier):
    """`names` maps kdforge's keys to the graph's values. It runs in onnxruntime, on the CPU."""

    version = 1
    input_form: ImageSpec

    def __init__(self, file: Path, graph: _Graph, names: dict[str, str], spec: ImageSpec) -> None:
        super().__init__()
        self.name, self.input_form, self.trained, self.has_head = file.name, spec, True, "logits" in names
        self.namings = [graph.about["classes"]] if graph.about.get("classes") else []
        self._graph, self._names, self.outputs = graph, names, sorted(names.items())
        self.register_buffer("checksum", torch.tensor(list(graph.checksum), dtype=torch.uint8))
        noise = np.random.default_rng(0).integers(0, 256, (2, *spec.size, spec.channels), np.uint8)
        self._gives_odds = False
        logits = self(torch.from_numpy(noise), ["logits"]).logits
        self._classes = 1 if logits is None else logits.shape[1]
        self._gives_odds = logits is not None and bool(logits.min() >= 0 and (logits.sum(1) - 1).abs().max() < 1e-2)
        self.multiply_adds = graph.multiply_adds(self._fed(noise[:1]).shape)

    @property
    def classifier(self) -> Any:
        return SimpleNamespace(weight=self.get_buffer("checksum").expand(self._classes, -1))

    def parameter_count(self) -> int:
        return self._graph.parameters

    def why_missing(self, key: str) -> str:
        option = "features" if key.startswith("features.") else key
        return f"Name one of the file's values in teacher.{option}."

    def forward(self, inputs: Tensor, wanted: Collection[str] = ()) -> Outputs:
        results = self._graph.run(self._fed(inputs.cpu().numpy()), list(self._names.values()))
        parts = {key: torch.from_numpy(results[name]).to(inputs.device).float() for key, name in self._names.items()}
        maps = {key: tracing.as_map(part, self.input_form.size) for key, part in parts.items()}
        flat: dict[str, Any] = {key: tracing.pooled(maps.pop(key)) for key in ("logits", "embedding") if key in maps}
        if self._gives_odds:
            flat["logits"] = flat["logits"].clamp(min=1e-30).log()
        flat.setdefault("embedding", flat.get("logits"))
        return Outputs(**flat, features=maps)

    def _fed(self, pixels: np.ndarray) -> np.ndarray:
        spec, dtype = self.input_form, self._graph.dtype
        values = pixels if dtype == np.uint8 else (pixels / np.float32(255) - spec.mean) / spec.std
        return np.ascontiguousarray(values if self._graph.channels_last else np.moveaxis(values, -1, 1), dtype)


class _Graph:
    """A session that also gives the `inner` values, and what the file says of itself."""

    def __init__(self, file: Path, inner: dict[str, str]) -> None:
        self._onnx, runtime = (require(name, "export") for name in ("onnx", "onnxruntime"))
        options = runtime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
        try:
            self._model = model = self._onnx.load(file, "protobuf")
            self.outputs = [value.name for value in model.graph.output]
            values = [name for node in model.graph.node for name in node.output]
            for option, name in inner.items():
                if name not in values:
                    raise UserError(
                        f'{file} has no value "{name}". {suggest(name, values) or suggest("", self.outputs)}', option
                    )
            model.graph.output.extend(
                self._onnx.ValueInfoProto(name=name) for name in sorted({*inner.values()} - {*self.outputs})
            )
            whole = model.SerializeToString()
            self._session = runtime.InferenceSession(whole, options, ["CPUExecutionProvider"])
        except UserError:
            raise
        except Exception as error:  # protobuf's and onnxruntime's have no common base
            raise UserError(f"can't run {file} as an ONNX model of up to 2 GB: {error}", "path") from error
        self.checksum = hashlib.sha256(whole + runtime.__version__.encode()).digest()
        self.parameters = sum(math.prod(weight.dims) for weight in model.graph.initializer)
        metadata = self._session.get_modelmeta().custom_metadata_map
        self.about = {
            key: json.loads(metadata[key]) for key in ("classes", "preprocessing") if "kdforge_format" in metadata
        }
        self.input, *more = self._session.get_inputs()
        if more or len(self.input.shape) != 4 or self.input.type not in _TYPES:
            raise UserError(f"{file} should take one batch of images, as floats or bytes.", "path")
        self.dtype, self.channels_last = _TYPES[self.input.type], self.input.shape[3] in (1, 3)
        sides = self.input.shape[1:3] if self.channels_last else self.input.shape[2:]
        self.size = tuple(sides) if all(isinstance(side, int) for side in sides) else None

    def run(self, pixels: np.ndarray, names: list[str]) -> dict[str, np.ndarray]:
        """A file with a fixed batch size gets its last batch filled up."""
        size = self.input.shape[0] if isinstance(self.input.shape[0], int) else len(pixels)
        batches = (np.resize(pixels[start:][:size], (size, *pixels.shape[1:])) for start in range(0, len(pixels), size))
        try:
            results = [self._session.run(names, {self.input.name: batch}) for batch in batches]
        except Exception as error:
            raise UserError(f"the file can't take inputs of {pixels.shape[1:]}: {error}", "size") from error
        return {name: np.concatenate(parts)[: len(pixels)] for name, *parts in zip(names, *results, strict=True)}

    def multiply_adds(self, shape: tuple[int, ...]) -> int:
        """Of its convolutions and matrix products, as far as ONNX can infer their shapes."""
        model = self._model
        given = next(value for value in model.graph.input if value.name == self.input.name)
        for dimension, size in zip(given.type.tensor_type.shape.dim, shape, strict=True):
            dimension.dim_value = size
        del model.graph.value_info[:]
        graph = self._onnx.shape_inference.infer_shapes(model, data_prop=True).graph
        values = (*graph.input, *graph.value_info, *graph.output)
        shapes = {value.name: [max(each.dim_value, 1) for each in value.type.tensor_type.shape.dim] for value in values}
        shapes |= {weight.name: list(weight.dims) for weight in graph.initializer}

        def work(node: Any) -> int:
            first, second, result = (shapes.get(name) or [0] for name in (*node.input[:2], node.output[0]))
            return math.prod(result[1:]) * (math.prod(second[1:]) if node.op_type == "Conv" else first[-1])

        return sum(work(node) for node in graph.node if node.op_type in ("Conv", "Gemm", "MatMul"))


@dataclass(eq=False, repr=False, kw_only=True)
class OnnxFile(Preprocessing):
    path: Annotated[Path, "the file"]
    logits: Annotated[str | None, 'the value that holds them; unset: "logits", or its one output; "": none'] = None
    embedding: Annotated[str | None, 'unset: "embedding" if it has that output, or else the logits'] = None
    features: Annotated[dict[str, str] | None, 'maps by kdforge\'s names, as { stage4 = "relu_16" }'] = None

    def model(self, context: ModelContext) -> OnnxModel:
        names = {key: name for key in ("logits", "embedding") if (name := getattr(self, key))}
        graph = _Graph(self.path, names | {f"features.{key}": name for key, name in (self.features or {}).items()})
        others = [name for name in graph.outputs if name not in (*names.values(), "embedding")]
        if self.logits is None and "logits" not in others and len(others) > 1:
            raise UserError(f'could be any of {", ".join(others)}. Name one, or "" for none.', "logits")
        if self.logits is None and others:
            names["logits"] = "logits" if "logits" in others else others[0]
        if self.embedding is None and "embedding" in graph.outputs:
            names["embedding"] = "embedding"
        if not names:
            raise UserError(f"name the embedding. The file's outputs are {', '.join(graph.outputs)}.", "embedding")
        own = graph.about.get("preprocessing") or {"size": graph.size or (224, 224)}
        spec = self.spec_from(TypeAdapter(ImageSpec).validate_python(own))
        return OnnxModel(self.path, graph, names | (self.features or {}), self.framed_as_student(spec, context))


@grouped_options
def onnx_teacher(context: ModelContext, file: OnnxFile, options: AdaptOptions) -> Teacher:
    """An ONNX file of an image model. Its input has ImageNet's mean and deviation, unless you say otherwise.

    Any value in its graph can be named as an output. Needs `kdforge[export]`.
    """
    if options.adapt == "finetune":
        raise UserError('an ONNX file can\'t be trained. Set this to "probe".', "adapt")
    return ClassifierTeacher(file.model(context), context, options)
