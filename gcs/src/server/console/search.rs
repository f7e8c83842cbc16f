//! What is typed into a search box.

use serde::Deserialize;

/// So that a short word does not find ids, which are seldom on show.
pub const SHORTEST_ID: usize = 4;

/// Every word must be found, in any letter case.
#[derive(Default, Deserialize)]
#[serde(from = "String")]
pub struct Words(Vec<String>);

impl From<String> for Words {
    fn from(typed: String) -> Self {
        Self(typed.to_lowercase().split_whitespace().map(Into::into).collect())
    }
}

/// What a search can find one thing by.
pub struct Traits<'a> {
    pub id: String,
    /// A word may be anywhere in one of these.
    pub texts: Vec<&'a str>,
    /// A word `key=value` with one of these keys must have the whole value, and `key=` takes any.
    pub fields: Vec<(&'a str, &'a str)>,
}

impl Words {
    /// `traits` is called only if there is something to look for.
    pub fn are_in<'a>(&self, traits: impl FnOnce() -> Traits<'a>) -> bool {
        self.0.is_empty() || {
            let traits = traits();
            self.0.iter().all(|word| traits.have(word))
        }
    }
}

impl Traits<'_> {
    fn have(&self, word: &str) -> bool {
        if let Some((key, wanted)) = word.split_once('=') {
            let mut values = self.fields.iter().filter(|(it, _)| it.to_lowercase() == key).peekable();
            if values.peek().is_some() {
                return values.any(|(_, value)| wanted.is_empty() || value.to_lowercase() == wanted);
            }
        }
        let mut texts = self.texts.iter().chain(self.fields.iter().map(|(_, value)| value));
        texts.any(|text| text.to_lowercase().contains(word)) || (word.len() >= SHORTEST_ID && self.id.starts_with(word))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_field_is_matched_whole_and_other_words_anywhere() {
        let traits =
            || Traits { id: "abcdef01".into(), texts: vec!["Train", "--lr=0.1"], fields: vec![("rack", "10")] };
        let finds = |typed: &str| Words::from(typed.to_owned()).are_in(traits);
        assert!(["", " rAIN ", "rack=10 train", "RACK=", "lr=0.1", "abcd"].into_iter().all(finds));
        assert!(!["rack=1", "zone=", "train eval", "abc", "cdef"].into_iter().any(finds));
    }
}
