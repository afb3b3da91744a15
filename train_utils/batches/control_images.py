"""Control images from photos. A model card repeats a function's source, so each uses only NumPy, Pillow and OpenCV."""

import numpy as np
from PIL import Image, ImageFilter


def canny(photo: Image.Image) -> Image.Image:
    import cv2  # pip install opencv-python-headless

    return Image.fromarray(cv2.Canny(np.asarray(photo), 100, 200)).convert("RGB")


def blur(photo: Image.Image) -> Image.Image:
    return photo.filter(ImageFilter.GaussianBlur((photo.width * photo.height) ** 0.5 / 64))


def gray(photo: Image.Image) -> Image.Image:
    return photo.convert("L").convert("RGB")


CONTROL_MAKERS = {"canny": canny, "blur": blur, "gray": gray}
