//! Root images for keiki's templates.
