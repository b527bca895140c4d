from repotool.data.samples import read_examples


def read_samples(path, specs, **options):
    """Each row of a file, however it groups them."""
    return (row for example in read_examples(path, specs, **options) for row in example.rows)
