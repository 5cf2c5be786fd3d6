"""The list of recipes. A recipe adds a few nodes to a Grower, and returns what they make."""

RECIPES = []


def recipe(weight):
    """The recipe is tried in proportion to its weight."""

    def enter(function):
        RECIPES.extend([function] * weight)
        return function

    return enter
