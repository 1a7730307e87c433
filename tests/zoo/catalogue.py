"""Every architecture in the zoo. They were chosen by popularity, and none goes because it fails."""

from tests.zoo import by_hand, from_transformers, from_vision_libraries

FAMILIES = {
    "transformers: text": from_transformers.TEXT,
    "transformers: experts": from_transformers.EXPERTS,
    "transformers: state spaces": from_transformers.STATE_SPACE,
    "transformers: vision": from_transformers.VISION,
    "transformers: speech": from_transformers.SPEECH,
    "transformers: text with images": from_transformers.MULTIMODAL,
    "torchvision": from_vision_libraries.TORCHVISION,
    "timm": from_vision_libraries.TIMM,
    "Plain torch": by_hand.BY_HAND,
}
BUILDERS = {name: builder for family in FAMILIES.values() for name, builder in family.items()}
