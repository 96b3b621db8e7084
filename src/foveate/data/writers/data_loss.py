"""The information that a conversion can lose or change."""

from collections import Counter
from collections.abc import Iterable
from enum import Enum

from foveate.data.dataset import Dataset, Sample


class DataLoss(Enum):
    """The kinds of information loss. Each value is the warning text for its count.

    The lowercase member names are the keys of `ConversionResult.losses`.
    """

    UNREADABLE_IMAGES = "Images omitted because they could not be read"
    UNSIZED_IMAGES = "Images omitted because their size is unknown or contradicts their labels"
    UNLABELLED_IMAGES = "Images omitted because they would wrongly become negatives"
    UNKNOWN_TAGS = "Unknown image-level labels written as absent"
    TAGS_AS_BOXES = "Image-level labels written as a box of the whole image"
    CLIPPED_BOXES = "Boxes clipped to their image"
    EMPTY_BOXES = "Boxes omitted because they have no area inside their image"
    DIFFICULT_FLAGS = "Boxes written without their difficult flag"
    CROWD_FLAGS = "Boxes written without their crowd flag"
    SPLITS = "Images that lose a split"
    ADDED_SPLITS = "Images assigned to a training split because the format requires one"
    UNLISTED_IMAGES = "Images outside train, val and test, written separately as 'other'"
    VALIDATION_ON_TRAIN = "Training images also listed as val because data.yaml requires that key"
    GROUPS = "Images that lose their group"
    IMAGE_IDS = "Images that lose their id"
    CLASS_IDS = "Classes that lose their id"
    CLASS_ORDER = "Classes that lose their index in the class order"
    UNUSED_CLASSES = "Classes omitted because no image has them"
    RENAMED_CLASSES = "Class directories renamed to be unique and portable"
    RENAMED_IMAGES = "Image copies renamed to be unique and portable"
    UNSUPPORTED_IMAGES = "Images in a file format that this label format's tools may not open"


DataLossCounts = Counter[DataLoss]


def count_box_flags(samples: Iterable[Sample]) -> DataLossCounts:
    boxes = [box for sample in samples for box in sample.boxes or ()]
    return Counter(
        {
            DataLoss.DIFFICULT_FLAGS: sum(box.difficult for box in boxes),
            DataLoss.CROWD_FLAGS: sum(box.crowd for box in boxes),
        }
    )


def count_grouped_samples(samples: Iterable[Sample]) -> int:
    return sum(sample.group is not None for sample in samples)


def count_image_ids(samples: Iterable[Sample]) -> int:
    """Count the ids that differ from the file stem. A VOC id is its image's stem."""
    return sum(sample.id is not None and sample.id != sample.path.stem for sample in samples)


def count_class_list_losses(dataset: Dataset, written_classes: set[str]) -> DataLossCounts:
    """Count the losses of a format with no class list, whose classes are read back sorted."""
    classes = [name for name in dataset.classes if name in written_classes]
    is_reordered = (name != other for name, other in zip(classes, sorted(classes), strict=True))
    return Counter(
        {
            DataLoss.CLASS_IDS: len(dataset.class_ids),
            DataLoss.CLASS_ORDER: sum(is_reordered),
            DataLoss.UNUSED_CLASSES: len(dataset.classes) - len(classes),
        }
    )
