//! Random secrets, idempotency keys and digests.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};

/// 192 bits cannot be guessed, and come to 32 characters of base 64 with no padding.
const SECRET_BYTES: usize = 24;

fn random_bytes<const COUNT: usize>() -> [u8; COUNT] {
    let mut bytes = [0; COUNT];
    getrandom::fill(&mut bytes).expect("Linux always has random bytes");
    bytes
}

pub fn new_secret() -> String {
    BASE64_URL_SAFE_NO_PAD.encode(random_bytes::<SECRET_BYTES>())
}

/// The SHA-256 in hexadecimal, by which certificates are pinned and secrets stored. A secret is
/// random, so it needs no slow hash.
pub fn digest(bytes: impl AsRef<[u8]>) -> String {
    hex::encode(ring::digest::digest(&ring::digest::SHA256, bytes.as_ref()))
}

/// Makes a write safe to repeat: the cluster acts on a key once, and answers as it did the first
/// time.
#[derive(Clone, Debug)]
pub struct Key(pub String);

impl Key {
    /// A random UUID.
    pub fn fresh() -> Self {
        let mut bytes = random_bytes::<16>();
        // RFC 9562 sets these bits for version 4, and for its own variant.
        bytes[6] = (bytes[6] & 0x0f) | 0x40;
        bytes[8] = (bytes[8] & 0x3f) | 0x80;
        let groups = [0..4, 4..6, 6..8, 8..10, 10..16].map(|range| hex::encode(&bytes[range]));
        Self(groups.join("-"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_digest_is_sha_256() {
        let expected = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";
        assert_eq!(digest("abc"), expected);
    }

    #[test]
    fn a_key_is_a_version_4_uuid() {
        let Key(key) = Key::fresh();
        let groups: Vec<_> = key.split('-').collect();
        let lengths: Vec<_> = groups.iter().map(|group| group.len()).collect();
        assert_eq!(lengths, [8, 4, 4, 4, 12]);
        assert!(groups[2].starts_with('4'), "{key}");
        assert!(groups[3].starts_with(['8', '9', 'a', 'b']), "{key}");
        assert_ne!(key, Key::fresh().0);
    }
}
