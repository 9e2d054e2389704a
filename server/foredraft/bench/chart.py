"""A bar chart of decode speed, as SVG."""

from html import escape

from foredraft.bench.report import Report, printable
from foredraft.bench.results import Result

# Okabe and Ito's palette, which stays distinct under colour blindness.
_COLOURS = ("#999999", "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00")
_MARGIN, _ROW, _BARS, _FIGURES = 20, 22, 460, 190
_CHARACTER = 7.5


def chart(report: Report) -> str:
    speeds = [result.decode_speed for result in report.results if result.decode_speed]
    scale = _BARS / max((speed.high or speed.value for speed in speeds), default=1)
    labels = list(dict.fromkeys(result.label for result in report.results))
    left = _MARGIN + 20 + _CHARACTER * max(map(len, labels), default=0)
    heading = f"{'Simulated decode' if report.simulated else 'Decode'} speed, tokens a second"
    note = f"Lines span the slowest and fastest request. Ratios are to {report.baseline}."
    shapes = [
        _text(_MARGIN, 30, heading, 'font-size="17" font-weight="600"'),
        _text(_MARGIN, 50, report.title, 'fill="#555"'),
        _text(_MARGIN, 68, note, 'fill="#555"'),
    ]
    y, workload = 76, None
    for result in report.results:
        if result.workload != workload:
            workload = result.workload
            shapes.append(_text(_MARGIN, y + 26, workload, 'font-weight="600"'))
            y += 34
        colour = _COLOURS[labels.index(result.label) % len(_COLOURS)]
        shapes += _bar(result, left, y, scale, colour)
        y += _ROW
    width = max(left + _BARS + _FIGURES, 2 * _MARGIN + _CHARACTER * len(report.title))
    height = y + _MARGIN
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" role="img" width="{width:.0f}" '
        f'height="{height}" viewBox="0 0 {width:.0f} {height}" font-family="sans-serif" '
        f'font-size="13" fill="#111">\n<title>{heading}</title>\n'
        '<rect width="100%" height="100%" fill="#fff"/>\n' + "\n".join(shapes) + "\n</svg>\n"
    )


def _bar(result: Result, left: float, y: int, scale: float, colour: str) -> list[str]:
    label = _text(left - 8, y + 13, result.label, 'text-anchor="end"')
    speed = result.decode_speed
    if speed is None:
        return [label, _text(left, y + 13, "not measured", 'fill="#555"')]
    low, high = (left + scale * (end or speed.value) for end in (speed.low, speed.high))
    ratio = f" ({result.decode_ratio.value:.2f}×)" if result.decode_ratio else ""
    return [
        label,
        f'<rect x="{left}" y="{y}" width="{scale * speed.value:.1f}" height="17" fill="{colour}"/>',
        f'<path d="M{low:.1f} {y + 4}v9m0 -4.5H{high:.1f}m0 -4.5v9" stroke="#111" fill="none"/>',
        _text(high + 8, y + 13, f"{speed.value:.1f}{ratio}"),
    ]


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y}" {style}>{escape(printable(text))}</text>'
