"""The round loop, aggregation and the observers' views, on tensors."""

import os

from fedmia.federation.offline import OFFLINE_SETTINGS

# Flower reads these once, when it is first imported.
os.environ.update(OFFLINE_SETTINGS)
