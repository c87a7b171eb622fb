"""Find tree crowns and map their species, on IDTReeS plots that the model has not seen.

Data and labels: NEON and the IDTReeS 2020 team.
"""

import argparse
from pathlib import Path

import geopandas
import pandas as pd

import geohsi

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("directory", type=Path, help="holds HSI/, CHM/, ITC/ and Field/")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--epochs", type=int)
parser.add_argument("--no-lidar", action="store_true", help="classify from the spectra alone")
args = parser.parse_args()

drawn_crowns = pd.concat(map(geopandas.read_file, sorted(args.directory.glob("ITC/*.shp"))))
field_data = pd.read_csv(args.directory / "Field/train_data.csv").drop_duplicates("indvdID")
drawn_crowns = drawn_crowns.merge(field_data[["indvdID", "taxonID"]], on="indvdID")
species = sorted(drawn_crowns.taxonID.value_counts().index[:8])

train, test = [], []
for path in sorted(args.directory.glob("HSI/*.tif")):
    plot = geohsi.open_scene(path, lidar=args.directory / "CHM" / path.name)
    labels = geohsi.open_labels(drawn_crowns, like=plot, column="taxonID", classes=species)
    scene = plot.drop_vars("lidar") if args.no_lidar else plot
    if int(path.stem.split("_")[1]) % 4:
        train.append((scene, labels))
    else:
        test.append((scene, labels, plot.lidar.compute()))

model = geohsi.fit(train, seed=args.seed, epochs=args.epochs)

maps, tables = [], []
for scene, _, heights in test:
    probabilities = scene.hsi.probabilities(model).compute()
    maps.append(geohsi.most_likely(probabilities))
    crowns = heights.hsi.segment_crowns(surface=False)
    # A crown takes the species with the highest mean probability over its pixels.
    table = geohsi.zonal_stats(probabilities, crowns)
    tables.append(table.assign(height=geohsi.zonal_stats(heights, crowns)["max"]))
trees = pd.concat(tables, ignore_index=True)

print(geohsi.assess(maps, [labels for _, labels, _ in test]))
summary = trees.groupby("class_name").agg(
    crowns=("height", "size"), area_ha=("area_ha", "sum"), mean_height=("height", "mean")
)
print(f"\n{summary.round(2)}")

# Each drawn crown is compared with the crown that was found at its centre.
reference = drawn_crowns[drawn_crowns.taxonID.isin(species)]
pairs = reference.set_geometry(reference.centroid).sjoin(trees).groupby(level=0).first()
is_correct = pairs.class_name == pairs.taxonID
print(
    f"\nBy crown: {is_correct.mean():.1%} of {len(pairs)} are correct, and "
    f"{is_correct.groupby(pairs.taxonID).mean().mean():.1%} in the mean over species."
)
