"""Write a classification set with small subjects: GTSDB's scenes that have signs of one group.

DATA holds train-tags.csv and test-tags.csv, with a 0/1 column for each of the four sign groups.
The whole street scene is the image, and the group is its class.
"""

import argparse
import csv
from pathlib import Path


def write_class_table(tag_table, class_table):
    with tag_table.open(newline="") as source, class_table.open("w", newline="") as destination:
        writer = csv.writer(destination)
        writer.writerow(["image", "label"])
        for row in csv.DictReader(source):
            groups = [name for name, value in row.items() if value == "1"]
            if len(groups) == 1:
                writer.writerow([row["image"], *groups])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the GTSDB directory")
    directory = parser.parse_args().data
    for split in ("train", "test"):
        write_class_table(directory / f"{split}-tags.csv", directory / f"{split}-classes.csv")


if __name__ == "__main__":
    main()
