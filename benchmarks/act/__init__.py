"""Whether a storage and reader pair feeds ACT the same data, and how fast."""
