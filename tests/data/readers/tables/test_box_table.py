"""Tables with one box per row. Every image is 40 x 20."""

import pytest

from foveate.data.dataset import Box
from foveate.data.read import read_labels


@pytest.mark.parametrize(
    "text",
    [
        "filename,width,height,class,xmin,ymin,xmax,ymax\na.jpg,40,20,cat,25,5,37.5,15",
        "image;label;X Min;Y Min;X Max;Y Max\na;cat;25;5,0;37,5;15",
        "image,label,x0,y0,x1,y1,area\na,cat,25,5,37.5,15,125",
        "image,animal,left,top,right,bottom\na,cat,25,5,37.5,15",
        "image,label,x,y,w,h,width,height\na,cat,25,5,12.5,10,40,20",
        "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image,width\ncat,25,5,12.5,10,a,40",
        "image,label,x_center,y_center,width,height\na,cat,0.78125,0.5,0.3125,0.5",
        "image,label,x,y,w,h\na,cat,0.78125,0.5,0.3125,0.5",
        "ImageID,Source,LabelName,Confidence,XMin,XMax,YMin,YMax\na,x,cat,1,.625,.9375,.25,.75",
        "image,label,x1,y1,x2,y2,x3,y3,x4,y4\na,cat,30,5,37.5,9,30,15,25,9",
        'image,label,bbox\na,cat,"[25, 5, 12.5, 10]"',
        'image,label,bbox\na,cat,"(25,5,37.5,15)"',
        "image;label;bbox_xywh\na;cat;25 5 12,5 10",
    ],
)
def test_equivalent_box_formats_give_same_xyxy(read_table, text):
    assert read_table(text).samples[0].boxes == (Box("cat", (25, 5, 37.5, 15)),)


def test_row_without_box_is_negative_and_flags_are_kept(read_table):
    text = "image,class,x1,y1,x2,y2,difficult,iscrowd\na,cat,1,2,3,4,1,0\na,dog,1,2,3,4,0,1\nb\n"
    first, second = read_table(text).samples
    assert [(box.difficult, box.crowd) for box in first.boxes] == [(True, False), (False, True)]
    assert (first.tags, first.unknown_tags, second.boxes) == ({"dog"}, {"cat"}, ())


def test_class_without_box_leaves_boxes_unknown(read_table):
    text = "image,class,x1,y1,x2,y2\na,cat,1,2,3,4\nb,{},,,,\n"
    assert read_table(text.format("cat")).samples[1].boxes is None
    assert read_table(text.format("No finding")).samples[1].boxes == ()


def test_boxes_without_class_column_get_default_class(read_table):
    dataset = read_table('image_id,width,height,bbox,source\na,80,40,"[30, 2, 5, 5]",field\n')
    assert (dataset.classes, dataset.samples[0].size) == (("object",), (80, 40))


def test_other_cells_determine_decimal_separator(read_table):
    text = "image;class;x1;y1;x2;y2\na;cat;1,5;2;1.234;4,125\n"
    assert read_table(text).samples[0].boxes[0].xyxy == (1.5, 2, 1234, 4.125)


@pytest.mark.parametrize("cell", ["1,200.5", "1.200,5", "1\u00a0200,5", "\uff11200\uff0e5"])
def test_spreadsheet_number_formats_are_parsed(read_table, cell):
    assert read_table(f"image;x1;y1;x2;y2\na;1;2;{cell};4\n").samples[0].boxes[0].xyxy[2] == 1200.5


def test_tags_named_like_box_edges_are_not_boxes(read_table):
    assert read_table("image,left,top,right,bottom\na,1,0,1,0\n").format == "table"


def test_labels_are_read_without_images(write_files):
    directory = write_files(files={"t.csv": "image,class,x1,y1,x2,y2\na.jpg,cat,1,2,3,4\n"})
    assert read_labels(directory / "t.csv").samples[0].boxes == (Box("cat", (1, 2, 3, 4)),)


@pytest.mark.parametrize(
    ("text", "line", "values"),
    [
        ("image,class,x1,y1,x2,y2\na,cat,1,2,,4", 2, ["''"]),
        ("image,class,x1,y1,x2,y2\na,cat,1,2,wide,4", 2, ["'wide'"]),
        ("image;class;x1;y1;x2;y2\na;cat;1;2;1,234;4", 2, ["'1,234'", "thousands"]),
        ("image;label;x1;y1;x2;y2\na;cat;1.048;20;1.300;400", 2, ["'1.048'", "thousands"]),
        ("image,class,x1,y1,x2,y2\na,cat,1,2,3,4\na,,1,2,3,4", 3, ["'class'"]),
        ("image,class,x1,y1,x2,y2\na,,1,2,3,4", 2, ["'class'"]),
        ("image,class,x1,y1,x2,y2\na,cat,20,10,3,4", None, ["negative", "x1, y1, x2, y2"]),
        ("image,class,bbox\na,cat,5 2 30 16", None, ["bbox_xyxy", "bbox_xywh"]),
        ("image,class,bbox\na,cat,5 2 3 1\nb,cat,1 2 3", 3, ["'1 2 3'", "'bbox'"]),
        ("image,class,x,y,w,h\na,cat,.5,.5,.2,.2", None, ["x, y, w, h", "x_center"]),
        ("image,x,y,w,h,hat,beard\na,5,5,9,9,1,0", None, ["hat, beard", "'class'"]),
        ("image,animal,pose,x1,y1,x2,y2\na,cat,flat,1,2,3,4", None, ["pose", "--label-columns"]),
        ("image,type,x1,y1,x2,y2\na,3,2,3,10,7\nb,2,2,3,10,7", None, ["'type'", "--label-columns"]),
    ],
)
def test_malformed_or_ambiguous_boxes_are_rejected(assert_table_rejected, text, line, values):
    assert_table_rejected(text, line, values)


def test_box_size_columns_are_not_image_size(read_table):
    assert (
        read_table("image,label,x1,y1,x2,y2,width,height\na,cat,2,3,10,7,8,4").samples[0].size
        is None
    )


def test_annotator_column_is_not_class_column(read_table):
    assert read_table("image,annotator,x1,y1,x2,y2\na,kim,2,3,10,7").classes == ("object",)
