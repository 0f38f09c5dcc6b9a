"""Every row of the table, and the trial of one."""

import shutil

import transformers
from vllm.model_executor.models import ModelRegistry

from tests.support.processes import Remote
from tests.zoo.checkpoints import Maker
from tests.zoo.drafts import DRAFTS
from tests.zoo.formats import VARIANTS
from tests.zoo.recipe import Recipe
from tests.zoo.recipes import RECIPES
from tests.zoo.refits import NEXT, RefitTrial
from tests.zoo.trial import FAILURES, NOT_BUILT, Result, Trial, cause

ARCHITECTURES = sorted(ModelRegistry.get_supported_archs(), key=str.lower)


def recipe_for(name):
    return (RECIPES | DRAFTS | VARIANTS).get(name, Recipe())


def make(name, folder, seed=1):
    shutil.rmtree(folder, ignore_errors=True)
    maker = Remote(Maker, f"{folder}.log")
    try:
        maker.make(name, folder, seed)
    finally:
        maker.kill()


def try_case(name, folder, *, in_engine=True, refit=False):
    """Leaves the checkpoint in `folder`, and what its processes printed beside it."""
    recipe = recipe_for(name)
    if not hasattr(transformers, recipe.like or name):
        return Result(NOT_BUILT, "Transformers has no class that writes its checkpoint")
    try:
        make(name, folder)
        if refit:
            make(name, folder / NEXT, seed=2)
    except FAILURES as error:
        return Result(NOT_BUILT, f"making its checkpoint: {cause(error, folder)}")
    options = {**recipe.options, "before": recipe.stand_in}
    with (RefitTrial if refit else Trial)(folder, options) as trial:
        verdict, why = trial.compare(in_engine=in_engine and not recipe.state_only)
    return Result(verdict, " ".join(filter(None, [recipe.stand_in and recipe.stand_in.__doc__, why])))
