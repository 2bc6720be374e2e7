"""`Choices`: the user's options that decide a source's rows, and how states hold them."""

import ast
from dataclasses import dataclass, fields
from typing import Any

import msgspec

from shardfmt.errors import UsageError
from shardfmt.plan.budget import Budget
from shardfmt.plan.history import Setup
from shardfmt.plan.layouts import Layout, Pack, Pad
from shardfmt.plan.planner import Order
from shardfmt.plan.state import Identity, malformed

_CLASSES: dict[str, Any] = {"Pack": Pack, "Pad": Pad, "Budget": Budget}


@dataclass(frozen=True)
class Choices:
    """A user's layout, budget, columns and order. `Setup` is their stored form."""

    layout: Layout
    budget: Budget | None
    columns: tuple[str, ...] | None
    order: Order

    def setup(self) -> Setup:
        """The stored form, which leaves out the options that are at their defaults."""
        options: dict[str, Any] = {"columns": self.columns}
        for each in filter(None, (self.layout, self.budget)):
            name = next(name for name, kind in _CLASSES.items() if isinstance(each, kind))
            values = ((field, getattr(each, field.name)) for field in fields(_CLASSES[name]))
            options[name] = {field.name: value for field, value in values if value != field.default}
        return Setup(msgspec.json.encode(options).decode(), **vars(self.order))

    @classmethod
    def of(cls, setup: Setup) -> "Choices":
        try:
            options = msgspec.json.decode(setup.layout, type=dict[str, Any])
            columns = msgspec.convert(options.pop("columns"), tuple[str, ...] | None)
            made = {name: _CLASSES[name](**each) for name, each in options.items()}
        except (msgspec.MsgspecError, KeyError, TypeError, UsageError) as error:
            raise malformed(f"it has the layout {setup.layout!r:.200} ({error!r})") from None
        order = Order(setup.shuffle, setup.seed, setup.window_size)
        return cls(made.get("Pack", made.get("Pad")), made.get("Budget"), columns, order)

    @classmethod
    def described(cls, identity: Identity) -> "Choices":
        """From a state of version 1, which has what `Rules.describe` said of each source."""
        order = Order(identity.shuffle, identity.seed, identity.window_size)
        if identity.layout == "plain samples":
            return cls(None, None, None, order)
        try:
            calls: Any = ast.parse(f"[{identity.layout}]", mode="eval").body
            call, *others = calls.elts
            options = {each.arg: ast.literal_eval(each.value) for each in call.keywords}
            if others:  # The sources' tokens were in columns of different names.
                options["column"] = None
            if options.get("group_by_length") == 0:
                options["group_by_length"] = False
            kind = {"Pack": Pack, "Pad": Pad}[call.func.id]
            return cls(kind(*map(ast.literal_eval, call.args), **options), None, None, order)
        except (AttributeError, KeyError, SyntaxError, TypeError, ValueError, UsageError):
            raise malformed(f"it has the layout {identity.layout!r:.200}") from None
