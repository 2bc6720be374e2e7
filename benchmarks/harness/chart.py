"""One chart of shardfmt over a peer at each work, as SVG."""

import math
from collections.abc import Callable, Iterator, Sequence
from html import escape

from benchmarks.harness.report import Ratio, times

_WIDTH, _TOP, _ROW, _BOTTOM = 860, 62, 26, 34
_LEFT, _RIGHT = 290, 630
# It has a background of its own, so that it reads the same on light and dark pages.
_PAPER, _INK, _FAINT, _GRID = "#ffffff", "#1f2328", "#59636e", "#d8dee4"
_WIN, _LOSS = "#2b7bba", "#e07b24"
_TICKS = [0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100]

Scale = Callable[[float], float]


def svg(bars: Sequence[Ratio], scale: float = 1) -> str:
    ends = [end for bar in bars for end in (bar.low, bar.high)]
    least = max((tick for tick in _TICKS if tick <= min([*ends, 0.3])), default=_TICKS[0])
    most = min((tick for tick in _TICKS if tick >= max([*ends, 3])), default=_TICKS[-1])

    def x(ratio: float) -> float:
        share = math.log(min(max(ratio, least), most) / least, most / least)
        return round(_LEFT + share * (_RIGHT - _LEFT), 1)

    end = _TOP + _ROW * len(bars)
    title = "shardfmt over the peer that is named beside each bar"
    title += f", on {scale:g} of the data" if scale != 1 else ""
    key = "Blue wins and orange loses. Lines are the range of the repeats."
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {end + _BOTTOM}" '
        f'width="{_WIDTH}" height="{end + _BOTTOM}" font-family="Helvetica, Arial, sans-serif" '
        'font-size="13" role="img">',
        f"<title>{title}</title>",
        f'<rect width="{_WIDTH}" height="{end + _BOTTOM}" rx="8" fill="{_PAPER}"/>',
        _text(16, 26, title, 'font-size="16" font-weight="bold"'),
        _text(16, 46, key, colour=_FAINT),
    ]
    for tick in _TICKS[_TICKS.index(least) : _TICKS.index(most) + 1]:
        parts.append(_path(f"M{x(tick)} {_TOP}V{end}", _FAINT if tick == 1 else _GRID))
        parts.append(_text(x(tick), end + 18, f"{tick:g}x", 'text-anchor="middle"', _FAINT))
    for number, bar in enumerate(bars):
        parts += _row(bar, x, _TOP + _ROW * number + _ROW // 2)
    return "\n".join([*parts, "</svg>\n"])


def _row(bar: Ratio, x: Scale, y: int) -> Iterator[str]:
    start, stop = sorted([x(1), x(bar.value)])
    colour = _WIN if bar.value >= 1 else _LOSS
    yield _text(_LEFT - 12, y + 4, bar.work, 'text-anchor="end"')
    yield f'<rect x="{start}" y="{y - 8}" width="{stop - start:.1f}" height="16" fill="{colour}"/>'
    yield _path(f"M{x(bar.low)} {y}H{x(bar.high)}", _INK)
    yield _text(_RIGHT + 66, y + 4, times(bar.value), 'text-anchor="end" font-weight="bold"')
    yield _text(_RIGHT + 74, y + 4, bar.other, colour=_FAINT)


def _text(x: float, y: float, text: str, style: str = "", colour: str = _INK) -> str:
    attributes = f'x="{x}" y="{y}" fill="{colour}" {style}'.rstrip()
    return f"<text {attributes}>{escape(text)}</text>"


def _path(steps: str, colour: str) -> str:
    return f'<path d="{steps}" stroke="{colour}" fill="none"/>'
