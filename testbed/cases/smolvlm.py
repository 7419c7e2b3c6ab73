"""A small vision-language model with real weights, and a drawn picture for it to describe."""

import base64
import io

from PIL import Image, ImageDraw

from testbed.hub import download

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "Describe this picture in one sentence."
EXPECTED_WORDS = ("red", "circle")
# Split, the picture would be encoded 17 times, which is slow on a CPU.
PROCESSOR_OPTIONS = {"do_image_splitting": False}


def checkpoint():
    return download(MODEL)


def picture():
    image = Image.new("RGB", (512, 512), "white")
    ImageDraw.Draw(image).ellipse((106, 106, 406, 406), fill="red")
    return image


def message_content():
    """The content of a user's message to an OpenAI chat endpoint."""
    png = io.BytesIO()
    picture().save(png, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    return [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": QUESTION}]
