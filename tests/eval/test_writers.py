import numpy as np
import pytest
import trimesh

from axolotl_jax.eval.statistics import summarize_metrics
from axolotl_jax.eval.tables import Cell, Table
from axolotl_jax.eval.writers import Figure, Link, write_html_page, write_tables
from axolotl_jax.visualization.figures import render_figure

MARKUP = '"><script>'


def test_write_html_page_escapes_every_text(tmp_path):
    table = Table(MARKUP, [[Cell(MARKUP)]], [[Cell(MARKUP, MARKUP, rank)] for rank in range(3)])
    blocks = [table, Figure(b"abc", "png", MARKUP), Link(MARKUP, MARKUP)]
    write_html_page(tmp_path / "page.html", MARKUP, {MARKUP: blocks, "Empty section": []})
    page = (tmp_path / "page.html").read_text()
    assert "<script>" not in page
    assert page.count("&#34;&gt;&lt;script&gt;") == 14
    assert 'src="data:image/png;base64,YWJj"' in page
    assert 'href="%22%3E%3Cscript%3E"' in page
    assert "Empty section" not in page


def test_write_tables_formats_latex_rows(tmp_path):
    header_rows = [[Cell(""), Cell("a_b", column_span=2)], [Cell("Method"), Cell("F ↑"), Cell("CD")]]
    rows = [[Cell("50%", column_span=3)], [Cell("[x]"), Cell("0.9", "0.1", rank=1), Cell("0.2", rank=2)]]
    write_tables(tmp_path, [Table("R&D", header_rows, rows)])
    latex = (tmp_path / "tables.tex").read_text()
    expected = r"""\begin{tabular}{lcc}
\toprule
{} & \multicolumn{2}{c}{a\_b} \\
{Method} & {F $\uparrow$} & {CD} \\
\midrule
\multicolumn{3}{l}{50\%} \\
{[x]} & {\textbf{0.9}} & {\underline{0.2}} \\
 & {\tiny$\pm$0.1} &  \\
\bottomrule
"""
    assert expected in latex
    assert r"\caption{R\&D}" in latex


@pytest.mark.parametrize(
    ("metric_name", "expected"),
    [("f_score", [0, 1]), ("voxel_iou_icp", [0, 1]), ("f_score_difference", [-1, 1]), ("chamfer", [0, 5.5825])],
)
def test_summarize_metrics_clips_interval_to_metric_range(metric_name, expected):
    summary = summarize_metrics([{metric_name: 0.1}, {metric_name: 0.9}], [metric_name])
    assert summary[f"{metric_name}_interval"] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("extents", [(2, 0.01, 2), (0.01, 2, 2), (0.1, 0.1, 2)], ids=["plate", "wall", "rod"])
def test_render_figure_shows_edge_on_object_from_another_side(extents):
    points = trimesh.sample.sample_surface(trimesh.creation.box(extents), 3000, seed=0)[0].astype(np.float32)
    figure = render_figure({"": points}, points, view_direction=(0, 0, 1), panel_size=128)
    is_covered = np.asarray(figure)[-256:].min(2) < 230
    top_area, bottom_area = is_covered.reshape(2, -1).sum(1)
    assert bottom_area > 3 * top_area
