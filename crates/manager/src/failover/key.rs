//! The key that a cluster's managers share, and etcd never sees.

use std::path::Path;

use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use ring::hmac;
use ring::rand::SystemRandom;
use weir_client::{new_secret, write_private};
use weir_protocol::{Code, Error, text};

pub const FILE: &str = "etcd.key";
/// Marks a key among other words, and leaves room for a later format.
const PREFIX: &str = "weir-key1.";
/// Random salts of this length do not repeat, so neither does a cipher key.
const SALT_BYTES: usize = 24;
/// A key is one short line, so a larger file is not a key.
const MAX_FILE_BYTES: usize = 1 << 16;

#[derive(Clone, PartialEq)]
pub struct Key(String);

impl Key {
    pub fn fresh() -> Self {
        Self(format!("{PREFIX}{}", new_secret()))
    }

    /// Finds a key in a text, which may be the whole command line that has it.
    pub fn parse(text: &str) -> Result<Self, Error> {
        let word = text
            .trim_start_matches('\u{feff}')
            .split_whitespace()
            .find(|word| word.starts_with(PREFIX) && word.len() == Self::fresh().0.len());
        word.map(|word| Self(word.into())).ok_or_else(|| {
            Error::invalid(
                "this is not a whole key",
                "copy what `weir etcd key` prints on a manager",
            )
        })
    }

    pub fn text(&self) -> &str {
        &self.0
    }

    pub fn load(home: &Path) -> Result<Option<Self>, Error> {
        let path = home.join(FILE);
        if !path.exists() {
            return Ok(None);
        }
        Self::parse(&text::read_file(&path, MAX_FILE_BYTES)?).map(Some)
    }

    /// Refuses to replace a key that has a store beside it, as that store could then never catch
    /// up.
    pub fn save(&self, home: &Path) -> Result<(), Error> {
        if home.join(weir_store::FILE).exists() && Self::load(home)?.is_some_and(|old| old != *self)
        {
            let message = format!(
                "{} is the home of another cluster's manager",
                home.display()
            );
            return Err(Error::new(
                Code::Conflict,
                message,
                "set WEIR_HOME to a new folder, or move this one away",
            ));
        }
        write_private(&home.join(FILE), self.0.as_bytes())
    }

    fn derive(&self, purpose: &str, salt: &[u8]) -> [u8; 32] {
        let key = hmac::Key::new(hmac::HMAC_SHA256, self.0.as_bytes());
        let tag = hmac::sign(&key, &[purpose.as_bytes(), &[0], salt].concat());
        tag.as_ref().try_into().expect("a SHA-256 has 32 bytes")
    }

    /// A secret that says nothing of the key.
    pub(super) fn secret(&self, purpose: &str) -> String {
        hex::encode(self.derive(purpose, &[]))
    }

    /// Each message has a cipher key of its own, so there is no limit to how many there are, and no
    /// nonce to keep.
    fn cipher(&self, context: &str, salt: &[u8]) -> (LessSafeKey, Nonce) {
        let key = UnboundKey::new(&CHACHA20_POLY1305, &self.derive(context, salt))
            .expect("it has the right length");
        (
            LessSafeKey::new(key),
            Nonce::assume_unique_for_key([0; NONCE_LEN]),
        )
    }

    /// Encrypts and authenticates a message. It opens only with the same `context`, which is its
    /// key in etcd, so it cannot be moved to another key.
    pub(super) fn seal(&self, context: &str, mut message: Vec<u8>) -> Vec<u8> {
        let salt: [u8; SALT_BYTES] = ring::rand::generate(&SystemRandom::new())
            .expect("Linux always has random bytes")
            .expose();
        let (cipher, nonce) = self.cipher(context, &salt);
        cipher
            .seal_in_place_append_tag(nonce, Aad::empty(), &mut message)
            .expect("it is not that long");
        message.extend(salt);
        message
    }

    pub(super) fn open(&self, context: &str, mut sealed: Vec<u8>) -> Option<Vec<u8>> {
        let salt = sealed.split_off(sealed.len().checked_sub(SALT_BYTES)?);
        let (cipher, nonce) = self.cipher(context, &salt);
        let length = cipher
            .open_in_place(nonce, Aad::empty(), &mut sealed)
            .ok()?
            .len();
        sealed.truncate(length);
        Some(sealed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_opens_only_whole_with_its_key_and_in_its_place() {
        let key = Key::fresh();
        let sealed = key.seal("7", b"secret".into());
        assert_eq!(key.open("7", sealed.clone()), Some(b"secret".into()));
        assert_eq!(key.open("8", sealed.clone()), None);
        assert_eq!(Key::fresh().open("7", sealed.clone()), None);
        assert_eq!(key.open("7", sealed[1..].into()), None);
        assert!(
            Key::parse(&format!("\u{feff}weir manager --join {}\r\n", key.text()))
                .is_ok_and(|read| read == key)
        );
    }
}
