"""From a CSV file of texts, some of them labelled, to a scikit-learn pipeline that classifies and a FAISS index."""

import argparse
import csv
from pathlib import Path

import faiss
import joblib
import pandas as pd
from sentence_transformers import SentenceTransformer
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from uniform_prior.adapters.sklearn import FewShotEstimator, UniformizerTransformer


def read_texts(path: Path, text: str, label: str, encoding: str) -> tuple[pd.Series, pd.Series]:
    """Each cell is read as text, so "NA" and "007" stay labels. Only an empty cell means that a row has none."""
    # Given a header, pandas would take the first column for an index if a row had one cell too many.
    cells = pd.read_csv(path, sep=None, engine="python", header=None, dtype=str, na_filter=False, encoding=encoding)
    cells = cells.fillna("").apply(lambda column: column.str.normalize("NFC").str.strip())
    header, rows = cells.iloc[0].str.casefold().tolist(), cells.iloc[1:]
    for name in (text, label):
        if header.count(name.casefold()) != 1:
            raise ValueError(f"The first row must name the column {name!r} once, but holds {cells.iloc[0].tolist()}.")
    texts, labels = (rows[header.index(name.casefold())] for name in (text, label))
    texts, labels = texts[texts != ""], labels[texts != ""].str.split().str.join(" ")
    names = labels.drop_duplicates()
    if alike := names[names.str.casefold().duplicated(keep=False)].tolist():
        raise ValueError(f"The labels {alike} differ only in case. Spell each class in one way.")
    if (names == "-1").any():
        raise ValueError("The label -1 may be a class or stand for none. Rename the class, or leave its cells empty.")
    if (names != "").sum() < 2 or texts.nunique() < 10:
        raise ValueError("It needs at least 10 different texts, and labels of at least 2 classes.")
    return texts, labels


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file", type=Path, help="with a header row. Leave the label empty where you have none")
parser.add_argument("--text", default="text", help="the column of texts (default: %(default)s)")
parser.add_argument("--label", default="label", help="the column of labels (default: %(default)s)")
parser.add_argument("--encoding", default="utf-8-sig", help="of the file, such as cp1252 or utf-16 (default: UTF-8)")
parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="default: %(default)s")
parser.add_argument("--ask", nargs="+", default=[], metavar="TEXT", help="new texts to classify and to search for")
parser.add_argument("--out", type=Path, default=Path("runs/texts"), help="default: %(default)s")
options = parser.parse_args()
if options.file.resolve() == (options.out / "predictions.csv").resolve():
    parser.error("The results would overwrite this file. Choose another --out.")
try:
    texts, labels = read_texts(options.file, options.text, options.label, options.encoding)
except (OSError, LookupError, ValueError, csv.Error) as error:
    parser.error(f"{options.file}: {error}\nCheck --text, --label and --encoding, and that the header comes first.")
try:
    options.out.mkdir(parents=True, exist_ok=True)
    encoder = SentenceTransformer(options.model)
except (OSError, ValueError) as error:
    parser.error(f"{error}\nCheck --model and --out.")

features = encoder.encode(texts.tolist())  # once, and not again for each fold
estimator = FewShotEstimator().fit(features, labels)
classify = make_pipeline(FunctionTransformer(encoder.encode), estimator)

# --8<-- [start:index]
uniformizer = UniformizerTransformer().fit(features)
to_vectors = make_pipeline(FunctionTransformer(encoder.encode), uniformizer)
vectors = uniformizer.transform(features)
index = faiss.IndexFlatIP(vectors.shape[1])  # the rows have unit length, so this ranks by cosine
index.add(vectors)
# --8<-- [end:index]

faiss.serialize_index(index).tofile(options.out / "index.faiss")
joblib.dump({"classify": classify, "to_vectors": to_vectors}, options.out / "pipelines.joblib")
answers = {"predicted": estimator.predict(features), "confidence": estimator.predict_proba(features).max(1)}
pd.DataFrame({"text": texts, "label": labels, **answers}).to_csv(options.out / "predictions.csv", index=False)
print(f"Wrote pipelines.joblib, index.faiss and predictions.csv to {options.out}")

counts = labels[labels != ""].value_counts()
print(f"{len(texts):,} texts, of which {counts.sum():,} have one of {len(counts):,} labels.")
if (folds := min(5, counts.iloc[1])) > 1:  # each fold must leave two classes to learn from
    scores = cross_val_score(estimator, features, labels, cv=StratifiedKFold(folds, shuffle=True, random_state=0))
    print(f"Accuracy in {folds}-fold cross-validation: {scores.mean():.1%}")
for question in options.ask:
    _, nearest = index.search(to_vectors.transform([question]), 3)
    print(f"\n{question} -> {classify.predict([question])[0]}", *texts.iloc[nearest[0]], sep="\n  ")
