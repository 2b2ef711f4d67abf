"""Finding out which parts of batchwell's classes a user has replaced."""


def is_batchwells(code: object) -> bool:
    """Whether a class or a function is defined in batchwell."""
    return str(getattr(code, "__module__", "")).startswith("batchwell.")


def overridden_members(instance: object) -> set[str]:
    """The inherited methods and properties that code from outside batchwell has replaced, in a class or the object."""
    classes = type(instance).__mro__
    own = [each for each in classes if is_batchwells(each)]
    foreign = [each for each in classes[: classes.index(own[-1])] if each not in own]
    inherited = {name for each in own for name in dir(each) if _is_code(getattr(each, name, None))}
    names = {name for each in foreign for name in vars(each)}
    # LightningCLI's --optimizer, for one, sets a method on the object.
    patches = {name: member for name, member in vars(instance).items() if name in inherited and callable(member)}
    names |= {name for name, member in patches.items() if not is_batchwells(member)}
    return {name for name in names & inherited if not name.startswith("__")}


def _is_code(member: object) -> bool:
    return callable(member) or isinstance(member, property)
