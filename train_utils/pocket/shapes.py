"""The pocket model's world: one coloured shape on a plain background, and a caption for it."""

from dataclasses import dataclass
from random import Random

from PIL import Image, ImageDraw

Colour = tuple[int, int, int]

SIZE = 64
COLOURS: dict[str, Colour] = {
    "red": (220, 40, 40),
    "green": (40, 170, 60),
    "blue": (40, 80, 220),
    "yellow": (240, 215, 40),
    "purple": (135, 50, 180),
    "orange": (245, 135, 25),
}
BACKGROUNDS: dict[str, Colour] = {"white": (240, 240, 240), "grey": (135, 135, 135), "black": (20, 20, 20)}
SHAPES = ("circle", "square", "triangle")
SUPERSAMPLING = 4  # Pillow does not antialias polygons.


@dataclass(frozen=True)
class Scene:
    shape: str
    colour: str
    background: str
    x: float
    y: float
    radius: float

    @classmethod
    def draw_from(cls, rng: Random) -> "Scene":
        radius = rng.uniform(13, 22)
        x = rng.uniform(radius + 1, SIZE - radius - 1)
        y = rng.uniform(radius + 1, SIZE - radius - 1)
        return cls(rng.choice(SHAPES), rng.choice(list(COLOURS)), rng.choice(list(BACKGROUNDS)), x, y, radius)

    @property
    def caption(self) -> str:
        return f"a {self.colour} {self.shape} on {self.background}"

    def mask(self, scale: float = 1.0) -> Image.Image:
        """Draw a mask that is white where the shape is, at `scale` times its size."""
        side = SIZE * SUPERSAMPLING
        mask = Image.new("L", (side, side))
        pen = ImageDraw.Draw(mask)
        x = SUPERSAMPLING * self.x
        y = SUPERSAMPLING * self.y
        r = SUPERSAMPLING * (self.radius * scale)
        if self.shape == "circle":
            pen.ellipse((x - r, y - r, x + r, y + r), fill=255)
        elif self.shape == "square":
            pen.rectangle((x - 0.85 * r, y - 0.85 * r, x + 0.85 * r, y + 0.85 * r), fill=255)
        else:
            pen.polygon([(x, y - r), (x + r, y + 0.85 * r), (x - r, y + 0.85 * r)], fill=255)
        return mask.reduce(SUPERSAMPLING)

    def paint(
        self, fill: Colour | None = None, ground: Colour | None = None, core: Colour | None = None
    ) -> Image.Image:
        """Draw the image. `fill` and `ground` replace the named colours; `core` adds a smaller shape inside."""
        image = Image.new("RGB", (SIZE, SIZE), ground or BACKGROUNDS[self.background])
        image.paste(fill or COLOURS[self.colour], mask=self.mask())
        if core:
            image.paste(core, mask=self.mask(scale=0.5))
        return image
