"""`foveate check`."""

from foveate.cli import options as opt
from foveate.cli.printing import print_metrics
from foveate.console import escape_control_characters


def check_dataset(
    data: opt.Data,
    images: opt.Images = None,
    image_column: opt.ImageColumn = None,
    label_columns: opt.LabelColumns = None,
    separator: opt.Separator = None,
    group_by: opt.GroupBy = None,
    json: opt.Json = False,
) -> None:
    """Count a dataset's labels, and list its problems."""
    from foveate.data.checks import validation

    result = validation.check(
        data,
        images=images,
        image_column=image_column,
        label_columns=label_columns,
        separator=separator,
        group_by=group_by,
    )
    print_metrics(result, as_json=json)
    if not json:
        lines = (escape_control_characters(str(problem)) for problem in result.problems)
        print("\n".join(lines) or "No problems found.")
