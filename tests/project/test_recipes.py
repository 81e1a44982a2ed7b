"""Every recipe runs as it is written, without a warning, and prints its result."""

import runpy
import warnings

import pytest
from places import ROOT
from processes import in_child

RECIPES = sorted((ROOT / "examples" / "recipes").glob("*.py"))


def warnings_of(recipe):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        runpy.run_path(str(recipe), run_name="__main__")
    return [str(one.message) for one in caught if one.category is UserWarning and one.filename == str(recipe)]


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: recipe.stem)
def test_a_recipe_runs(recipe, capfd):
    assert in_child(warnings_of, recipe) == []
    assert any(character.isdigit() for character in capfd.readouterr().out)
