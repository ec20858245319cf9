"""Delimited text: every unambiguous way to save the same points gives those points, and the others are refused."""

import numpy as np
import pytest

import axolotl_jax as ax

POINTS = np.random.default_rng(0).normal(size=(12, 3)).round(4)


def write_table(tmp_path, header, row_format, name="a.csv", decimal=".", encoding="utf-8"):
    cells = [[str(value).replace(".", decimal) for value in point] for point in POINTS]
    rows = [row_format.format(x=x, y=y, z=z, index=index) for index, (x, y, z) in enumerate(cells)]
    path = tmp_path / name
    path.write_text("\n".join([*header, *rows]) + "\n", encoding=encoding)
    return path


@pytest.mark.parametrize(
    ("header", "row_format"),
    [
        (["# columns: x y z r g b"], "{x} {y} {z} 9 8 7"),
        (["X [m] Y [m] Z [m] R G B"], "{x} {y} {z} 9 8 7"),
        (["//X,Y,Z,Nx,Ny,Nz"], "{x} {y} {z} 0 0 1"),
        ([",0,1,2"], "{index},{x},{y},{z}"),
        (["0,1,2"], "{x},{y},{z}"),
        (["timestamp,pos_x,pos_y,pos_z"], "{index}.5,{x},{y},{z}"),
        (["normal_x,normal_y,normal_z,PosX,PosY,PosZ"], "0,0,1,{x},{y},{z}"),
        (["Points:0,Z,height,Y,X"], "5,{z},7,{y},{x}"),
        (["Name,X,Y,Z"], "P{index},{x},{y},{z}"),
        (["Name\tX\tY\tZ"], "point {index}\t{x}\t{y}\t{z}"),
        (["Scan of 8 1 2027", "", "id;x;y;z"], "{index};{x};{y};{z};"),
        (["sep=;", "x;y;z"], "{x};{y};{z}"),
        ([], "P{index} {x} {y} {z}"),
        ([], "{x}, {y}, {z}"),
        ([], "{x}\t\t{y}\t{z}"),
    ],
)
def test_read_selects_coordinate_columns(tmp_path, header, row_format):
    np.testing.assert_array_equal(ax.read(write_table(tmp_path, header, row_format)).points, POINTS)


@pytest.mark.parametrize("row_format", ["{x};{y};{z}", "{x}\t{y}\t{z}", "{x} {y} {z}", '"{x}","{y}","{z}"'])
def test_read_accepts_decimal_commas(tmp_path, row_format):
    path = write_table(tmp_path, [], row_format, decimal=",", encoding="utf-16")
    np.testing.assert_array_equal(ax.read(path).points, POINTS)


def test_read_names_the_columns_that_it_used(tmp_path):
    capture = ax.read(write_table(tmp_path, ["t,pos_z,pos_x,pos_y"], "{index},{z},{x},{y}"))
    assert capture.notes == ("Read x, y and z from columns 3, 4, 2 (pos_x, pos_y, pos_z) of a.csv.",)


@pytest.mark.parametrize(
    ("header", "row_format", "message"),
    [
        ([], "{index} {x} {y} {z}", "like an index"),
        (["a,b,c,d"], "{x},{y},{z},1", "cannot identify"),
        (["hit_x,hit_y,hit_z,cam_x,cam_y,cam_z"], "{x},{y},{z},1,2,3", "several sets"),
        (["time,pos_x,pos_y"], "{z},{x},{y}", "only two"),
        (["lat,lon,alt"], "{x},{y},{z}", "latitude"),
        (["scan id x y z"], "{index} {x} {y} {z}", "does not have the rows' 4 columns"),
        (["x;y;z"], "1,200;{y};{z}", "thousands"),
    ],
)
def test_read_refuses_ambiguous_table(tmp_path, header, row_format, message):
    with pytest.raises(ax.InputError, match=message):
        ax.read(write_table(tmp_path, header, row_format))


def test_read_skips_summary_row(tmp_path):
    path = write_table(tmp_path, ["name,x,y,z"], "P{index},{x},{y},{z}")
    path.write_text(path.read_text() + "Total,90.7,120.7,148.8\n")
    np.testing.assert_array_equal(ax.read(path).points, POINTS)


def test_read_pts_concatenates_scans_and_checks_their_counts(tmp_path):
    path = write_table(tmp_path, ["12"], "{x} {y} {z} -100 1 2 3", name="a.pts")
    scan = path.read_text()
    path.write_text(2 * scan)
    np.testing.assert_array_equal(ax.read(path).points, np.tile(POINTS, (2, 1)))
    path.write_text(scan + scan.replace("12\n", "13\n", 1))
    with pytest.raises(ax.InputError, match="24 points, expected 25"):
        ax.read(path)
