import numpy as np
import pytest

from affseg.errors import InputError
from affseg.store.image import ImageSpec
from affseg.store.opening import as_image
from affseg.store.point_tables import read_point_table

IMAGE = as_image(np.broadcast_to(np.uint8(0), (40, 2000)), ImageSpec(axes="yx"))


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "points.csv").write_bytes(text.encode(encoding))
    return read_point_table(tmp_path / "points.csv")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        "y,x\n3,1200.5\n10,7\n",
        ' ,Fläche," X ",Y\r\n1,"a, b",1200.500,3.000\r\n,,,\r\n2,c,7,10',
        "sep=;\rX (px);Y [pixels]\r1.200,5;3\r7;10\r",
        "Zellen, gezählt\n\ny\tx\n3\t1,200.5\n#a remark\n1e1\t+7\n\n",
        "# y x\n3 1200.5\n10   7\n",
        "# in z, y, x, as always\nname,y,x\n#1,3,1200.5\n#2,10,7\n",
        " ,Label,X,Y\n1,max,1200.5,3\n2,,7,10\n3,Mean,603.75,6.5\n4,SD,843.9,4.9\n",
        "y,x,\n3,1200.5,\ny,x,\n10,7,\n",
    ],
)
def test_a_table_reads_alike_however_it_was_saved(text, encoding, tmp_path):
    table = read(tmp_path, text, encoding)
    assert table.points(IMAGE).tolist() == [[3, 1200.5], [10, 7]]
    assert table.voxels(IMAGE).tolist() == [[3, 1201], [10, 7]]
    assert table.samples(IMAGE).tolist() == [0, 0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("3,4\n5,6\n", "no header"),
        ("", "no header"),
        ("y,x\n3,4\n5,six\n", "Line 3 .* 'six' for x"),
        ("y,x\n\n3,\n", "Line 3 .* no number for x"),
        ("y,x\n3,5,4,5\n", "Line 2 .* more cells"),
        ('y,x\n3,"1,200"\n', "fraction or over a thousand"),
        ("y;x\n3;1.200\n", "fraction or over a thousand"),
        ("y (µm),x (µm)\n3,4\n", "not in pixels"),
        ("y,x,X\n3,4,5\n", "two columns x"),
        ("y,x\n40,4\n", "y = 40, .* 0 to 39"),
        ("y,x\n4,-1\n", "x = -1"),
        ("z,y,x\n2,3,4\n", "is 2D"),
        ("sample,y\n0,4\n", "no column x"),
        ("x (px) y (px)\n1 2 3\n", "does not fit its header"),
        ("PK\x03\x04", "Save the table as CSV"),
    ],
)
def test_a_doubtful_table_is_refused_with_its_cause(text, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text).voxels(IMAGE)


def test_a_stack_of_pictures_needs_the_sample(tmp_path):
    stack = as_image(np.zeros((3, 8, 8)), ImageSpec(axes="syx"))
    assert read(tmp_path, "x,y,Sample\n1,2,2\n7.9,0,0\n").samples(stack).tolist() == [2, 0]
    assert read(tmp_path, "x,y\n7.9,-0.4\n").voxels(stack).tolist() == [[0, 7]]
    for text, message in (("x,y\n1,2\n", "needs a column sample"), ("x,y,sample\n1,2,3\n", "samples 0 to 2")):
        with pytest.raises(InputError, match=message):
            read(tmp_path, text).samples(stack)
