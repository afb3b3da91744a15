"""The configs that come with the package, which `--config` finds by name."""

from pathlib import Path

from ..errors import TrainingError
from ..files import check_path

PACKAGE = Path(__file__).resolve().parent.parent
# pip installs a clone's configs/ as train_utils/recipes/.
FOLDER = PACKAGE / "recipes" if (PACKAGE / "recipes").is_dir() else PACKAGE.parent / "configs"


def recipe_names() -> list[str]:
    return sorted(path.stem for path in FOLDER.glob("*.toml"))


def is_recipe(path: Path) -> bool:
    return path.resolve().parent == FOLDER


def find_config(name: str) -> Path:
    """The user's file of that name if there is one, else the recipe."""
    path = check_path("--config", name)
    if path.is_file():
        return path
    if (recipe := name.removesuffix(".toml")) in recipe_names():
        return FOLDER / f"{recipe}.toml"
    if not path.exists():
        raise TrainingError(f"--config {name}: no such file or recipe. The recipes are {', '.join(recipe_names())}")
    return path
