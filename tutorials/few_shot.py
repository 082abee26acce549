# %% [markdown]
# # From a folder to a classifier
#
# In this tutorial we classify a folder of pictures from three labelled examples per class, without training a network.
# A pretrained backbone (a 47 MB download) turns the pictures into features, and a `FewShotClassifier` does the rest.

# %%
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import matplotlib.pyplot as plt
import timm
from PIL import Image
from sklearn.datasets import load_sample_image

from uniform_prior import FewShotClassifier, ImageFiles, embed

# %% tags=["parameters"]
BACKBONE, PRETRAINED = "resnet18.a1_in1k", True

# %% [markdown]
# ## Make the folders
#
# We cut one of scikit-learn's photographs into 160 tiles. Twelve go into `examples`, which has a subfolder for each
# class, and the rest into `photos`. If you have folders of your own, set `root` to their parent instead.
# The photograph is by [danielbuechele](https://www.flickr.com/photos/danielbuechele/), under
# [CC BY 2.0](https://creativecommons.org/licenses/by/2.0/).

# %% alt="A pagoda above a lake. Yellow squares mark three tiles each of lake, sky, tower and trees"
LABELLED = {  # (row, column)
    "lake": [(5, 12), (6, 9), (6, 10)],
    "sky": [(0, 1), (1, 13), (3, 10)],
    "tower": [(2, 5), (4, 3), (6, 6)],
    "trees": [(5, 15), (8, 11), (9, 2)],
}
scene, temporary = load_sample_image("china.jpg")[-400:], TemporaryDirectory()
root = Path(temporary.name)
plt.figure(figsize=(6.4, 4), layout="constrained")
plt.imshow(scene)
for row, column in product(range(10), range(16)):
    top, left = 40 * row, 40 * column
    name = next((name for name, tiles in LABELLED.items() if (row, column) in tiles), None)
    folder = root / "examples" / name if name else root / "photos"
    folder.mkdir(parents=True, exist_ok=True)
    Image.fromarray(scene[top : top + 40, left : left + 40]).save(folder / f"{row}-{column}.png")
    if name:
        plt.gca().add_patch(plt.Rectangle((left, top), 40, 40, fill=False, color="yellow"))
        plt.text(left + 2, top + 38, name, size=8, bbox={"color": "yellow", "pad": 1})
plt.axis("off")
plt.show()

# %% [markdown]
# ## Classify
#
# `embed` resizes and normalizes the files as the backbone expects. We give the classifier the unlabelled pictures too,
# because it learns a good deal from how they cluster.

# %%
backbone = timm.create_model(BACKBONE, pretrained=PRETRAINED, num_classes=0)
examples, photos = ImageFiles.from_class_folders(root / "examples"), ImageFiles(root / "photos")
features, _ = embed(backbone, photos)
classifier = FewShotClassifier().fit(*embed(backbone, examples), unlabelled=features)
names = [examples.classes[label] for label in classifier.predict(features)]
for path, name in zip(photos.paths[::30], names[::30], strict=True):
    print(f"{path.name}: {name}")

# %% [markdown]
# ## Check the predictions
#
# The softmax of the classifier's output gives each class's probability. Below, the pictures of each predicted class run
# from the most confident to the least, so those on the right are the ones to check. If one is wrong, move it into the
# right folder of `examples` and fit again.

# %% alt="Eight tiles per class. Confident ones show plain water, sky, roofs or leaves; doubtful ones mix two classes"
confidence = classifier(features).softmax(1).amax(1)
ranking = confidence.argsort(descending=True).tolist()
figure, grid = plt.subplots(len(examples.classes), 8, figsize=(8, 1.2 * len(examples.classes)), layout="constrained")
plt.setp(grid, xticks=[], yticks=[], frame_on=False)
for name, panels in zip(examples.classes, grid, strict=True):
    found = [index for index in ranking if names[index] == name]
    shown = found if len(found) <= 8 else [found[(len(found) - 1) * place // 7] for place in range(8)]
    panels[0].set_ylabel(f"{name} ({len(found)})")
    for panel, index in zip(panels, shown, strict=False):
        with Image.open(photos.paths[index]) as picture:
            panel.imshow(picture.convert("RGB"))
        panel.set_title(f"{confidence[index]:.0%}", size=10)
plt.show()

# %% [markdown]
# For images that are far from photographs, such as handwriting, [training an encoder](../train-encoder.md) can work
# better.
