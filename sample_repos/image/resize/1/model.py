"""An image file to the pixels that ResNet-50 was trained on."""

import io

import numpy as np
import triton_python_backend_utils as pb_utils
from PIL import Image

SIZE = 224
CENTRE = 0.875  # The share of the shorter side that is kept.
MEAN = np.float32([0.485, 0.456, 0.406])
DEVIATION = np.float32([0.229, 0.224, 0.225])


def pixels(file):
    image = Image.open(io.BytesIO(file), formats=["JPEG", "PNG"]).convert("RGB")
    side = CENTRE * min(image.size)
    left, top = (image.width - side) / 2, (image.height - side) / 2
    image = image.resize((SIZE, SIZE), Image.Resampling.BICUBIC, box=(left, top, left + side, top + side))
    return ((np.asarray(image, np.float32) / 255 - MEAN) / DEVIATION).transpose(2, 0, 1)


def respond(request):
    try:
        batch = np.stack([pixels(file) for file in request.inputs()[0].as_numpy().ravel()])
    except (OSError, Image.DecompressionBombError) as error:
        # Returned and not raised, so that it fails only this request.
        refusal = pb_utils.TritonError(f"not a usable JPEG or PNG file: {error}", pb_utils.TritonError.INVALID_ARG)
        return pb_utils.InferenceResponse(error=refusal)
    return pb_utils.InferenceResponse([pb_utils.Tensor("pixels", batch)])


class TritonPythonModel:
    def execute(self, requests):
        return [respond(request) for request in requests]
