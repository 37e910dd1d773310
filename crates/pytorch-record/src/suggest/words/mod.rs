//! What a module's name says, and how alike two names are.

mod vocabulary;

use vocabulary::{EXCLUSIVE, IMPLIED, is_generic, meanings_of, words_in};

use crate::key::{Key, Numbered};

/// What each kind of shared word is worth.
const KNOWN_WORD: f32 = 3.0;
const UNKNOWN_WORD: f32 = 2.0;
const ABBREVIATION: f32 = 1.5;
const GENERIC_WORD: f32 = 0.4;
/// Generic words together never settle a doubt.
const MOST_FOR_GENERIC_WORDS: f32 = 0.8;

#[derive(Clone, Default)]
pub struct Words {
    meanings: Vec<&'static str>,
    /// The meanings after the last index, which describe the module rather than its block.
    local: Vec<&'static str>,
    has_unknown_local_word: bool,
    pub unknown: Vec<String>,
    generic: Vec<String>,
    pub place: Option<Place>,
    /// How many of the name's numbers come before the word that gives its place.
    pub numbers_before_place: usize,
}

/// The layers that are often fused.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Role {
    Query,
    Key,
    Value,
    Gate,
    Up,
}

/// Where a name puts its module among its peers.
#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    Nth(usize),
    Last,
}

/// When a norm runs within its block.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Moment {
    Start,
    BeforeAttention,
    AtAttention,
    AfterAttention,
    AfterUnnamedSublayer,
    BeforeCross,
    AtCross,
    AfterCross,
    BeforeFeedForward,
    AtFeedForward,
    AfterFeedForward,
    End,
}

/// Where one of a path's dotted segments lies.
#[derive(Clone, Copy)]
struct Position {
    /// Whether `up` and `down` here mean the halves of a U-Net, rather than a feed-forward's
    /// layers.
    directions_are_halves: bool,
    /// Before the first index, `in` and `out` mean those halves too.
    is_before_blocks: bool,
    is_local: bool,
    names_the_module: bool,
    numbers_before: usize,
}

/// The role in the last segment of a module's path.
pub fn role(path: &str) -> Option<Role> {
    const ROLES: [(&str, Role); 5] = [
        ("query", Role::Query),
        ("key", Role::Key),
        ("value", Role::Value),
        ("gate", Role::Gate),
        ("up", Role::Up),
    ];
    let words = Words::new(Key(path).leaf());
    let found: Vec<_> = ROLES
        .iter()
        .filter(|(meaning, _)| words.has(meaning))
        .collect();
    match found[..] {
        [(_, only)] => Some(*only),
        _ => None,
    }
}

/// The parts that the last segment of a path says are fused, in their order.
pub fn fused_roles(path: &str) -> &'static [Role] {
    let words = Words::new(Key(path).leaf());
    if words.has("qkv") {
        &[Role::Query, Role::Key, Role::Value]
    } else if words.has("kv") {
        &[Role::Key, Role::Value]
    } else if !(words.has("gate") && words.has("up")) {
        &[]
    } else if path.rfind("gate") < path.rfind("up") {
        &[Role::Gate, Role::Up]
    } else {
        &[Role::Up, Role::Gate]
    }
}

impl Words {
    pub fn new(path: &str) -> Self {
        Self::of_module(path, 2)
    }

    /// `rank` is that of the module's weight.
    pub fn of_module(path: &str, rank: usize) -> Self {
        let template = Key(path).template();
        let segments: Vec<_> = template.split('.').collect();
        let is_index = |segment: &&str| segment.chars().eq([Numbered::HOLE]);
        // An index at the end, as in `to_out.0`, picks from a Sequential and starts no block.
        let named = segments.len() - segments.iter().copied().rev().take_while(is_index).count();
        let first_index = segments[..named].iter().position(is_index).unwrap_or(0);
        let last_index = segments[..named].iter().rposition(is_index).unwrap_or(0);

        let mut words = Self::default();
        let mut places = Vec::new();
        let mut numbers_before = 0;
        for (number, segment) in segments.iter().enumerate() {
            let is_last = number + 1 >= named;
            let is_local = number >= last_index;
            let position = Position {
                directions_are_halves: rank != 2 || !is_last,
                is_before_blocks: number < first_index,
                is_local,
                names_the_module: if last_index > 0 { is_local } else { is_last },
                numbers_before,
            };
            words.read_segment(segment, position, &mut places);
            numbers_before += segment.matches(Numbered::HOLE).count();
        }
        places.dedup();
        if let [only] = places[..] {
            words.place = Some(only);
        }
        words.draw_conclusions();
        words
    }

    fn read_segment(&mut self, segment: &str, position: Position, places: &mut Vec<Place>) {
        let words = words_in(segment);
        // `image_to_token` and `token_to_image` have the same words.
        let directions = words.array_windows().filter(|[_, word, _]| word == "to");
        self.unknown
            .extend(directions.map(|phrase| phrase.join(" ")));
        for word in words {
            let is_direction = word == "up" || word == "down";
            let names_a_half =
                position.is_before_blocks || (is_direction && position.directions_are_halves);
            let read = |&meaning: &&'static str| match meaning {
                "in" | "down" if names_a_half => "descending",
                "out" | "up" if names_a_half => "ascending",
                _ => meaning,
            };
            let meanings: Vec<_> = meanings_of(&word).iter().map(read).collect();
            if position.is_local {
                self.local.extend(&meanings);
                if let Some(place) = place(&word, &meanings) {
                    places.push(place);
                    self.numbers_before_place = position.numbers_before;
                }
            }
            if is_generic(&word) {
                self.generic.push(word);
            } else if meanings.is_empty() {
                self.has_unknown_local_word |= position.names_the_module;
                self.unknown.push(word);
            }
            self.meanings.extend(meanings);
        }
    }

    fn draw_conclusions(&mut self) {
        if self.has("ffn") && !self.has("norm") {
            self.replace("out", "down");
            self.replace("in", "up");
        }
        let moment = self.moment().filter(|_| self.is_block_norm());
        let holds = |meaning: &&str| match *meaning {
            "self attention" => self.has("attention") && !self.has("cross"),
            "first half" => self.has("encoder") || self.has("descending"),
            "second half" => self.has("decoder") || self.has("ascending"),
            "early norm" => moment.is_some_and(|moment| moment <= Moment::AtAttention),
            "late norm" => moment.is_some_and(|moment| moment >= Moment::BeforeFeedForward),
            _ => false,
        };
        let implied: Vec<_> = IMPLIED.into_iter().filter(holds).collect();
        self.meanings.extend(implied);
        self.meanings.sort_unstable();
        self.meanings.dedup();
        for list in [&mut self.unknown, &mut self.generic] {
            list.sort_unstable();
            list.dedup();
        }
    }

    pub fn has(&self, meaning: &str) -> bool {
        self.meanings.contains(&meaning)
    }

    pub fn replace(&mut self, meaning: &str, other: &'static str) {
        for own in self.meanings.iter_mut().filter(|own| **own == meaning) {
            *own = other;
        }
    }

    /// For a norm that serves the attention, whatever its name suggests.
    pub fn serve_attention(&mut self) {
        self.meanings.retain(|meaning| *meaning != "out");
        self.serve(&["attention", "self attention"]);
    }

    pub fn serve_feed_forward(&mut self) {
        self.serve(&["ffn"]);
    }

    fn serve(&mut self, sublayer: &[&'static str]) {
        self.meanings
            .retain(|meaning| !["attention", "self attention", "ffn"].contains(meaning));
        self.meanings.extend(sublayer);
        self.place = None;
    }

    pub fn is_token_embedding(&self) -> bool {
        (self.has("token") || self.has("embedding")) && !self.has("position") && !self.has("type")
    }

    pub fn is_block_norm(&self) -> bool {
        let has = |meaning| self.local.contains(&meaning);
        has("norm") && !has("query") && !has("key") && !has("value")
    }

    /// For a norm, if its name tells.
    pub fn moment(&self) -> Option<Moment> {
        use Moment::*;
        let has = |meaning| self.local.contains(&meaning);
        let is_before = has("pre") || has("in");
        let is_after = has("post");
        let around = |before, at, after| match (is_before, is_after) {
            (true, false) => Some(before),
            (false, true) => Some(after),
            _ => Some(at),
        };
        if has("cross") {
            around(BeforeCross, AtCross, AfterCross)
        } else if has("ffn") {
            around(BeforeFeedForward, AtFeedForward, AfterFeedForward)
        } else if has("attention") {
            around(BeforeAttention, AtAttention, AfterAttention)
        } else if self.has_unknown_local_word {
            // That word may be the name of a sublayer.
            None
        } else if is_before {
            Some(Start)
        } else if is_after {
            Some(AfterUnnamedSublayer)
        } else {
            (has("final") || has("out")).then_some(End)
        }
    }

    /// The evidence that two names stand for one module: what they share, less what contradicts it.
    /// Words that only one has count for nothing, or the shortest name would win every doubt.
    pub fn likeness(&self, other: &Self) -> f32 {
        let shared = |own: &[String], others: &[String]| {
            own.iter().filter(|word| others.contains(word)).count() as f32
        };
        let known = self
            .meanings
            .iter()
            .filter(|meaning| !IMPLIED.contains(meaning) && other.has(meaning));
        let is_abbreviated = |word: &&String| {
            !other.unknown.contains(word)
                && other.unknown.iter().any(|long| abbreviates(word, long))
        };
        KNOWN_WORD * known.count() as f32
            + UNKNOWN_WORD * shared(&self.unknown, &other.unknown)
            + ABBREVIATION * self.unknown.iter().filter(is_abbreviated).count() as f32
            + (GENERIC_WORD * shared(&self.generic, &other.generic)).min(MOST_FOR_GENERIC_WORDS)
            - self.contradiction(other)
    }

    fn contradiction(&self, other: &Self) -> f32 {
        let contradicts = |set: &[&str]| {
            let has_one = |words: &Self| set.iter().any(|meaning| words.has(meaning));
            let share_one = set
                .iter()
                .any(|meaning| self.has(meaning) && other.has(meaning));
            has_one(self) && has_one(other) && !share_one
        };
        EXCLUSIVE
            .iter()
            .filter(|(set, _)| contradicts(set))
            .map(|(_, cost)| cost)
            .sum()
    }
}

/// Either way round.
fn abbreviates(a: &str, b: &str) -> bool {
    a.len().min(b.len()) >= 3 && (a.starts_with(b) || b.starts_with(a))
}

fn place(word: &str, meanings: &[&str]) -> Option<Place> {
    let has_any = |wanted: &[&str]| meanings.iter().any(|meaning| wanted.contains(meaning));
    match word {
        "first" | "a" | "stem" => Some(Place::Nth(0)),
        "second" | "b" => Some(Place::Nth(1)),
        "third" => Some(Place::Nth(2)),
        _ if has_any(&["in", "pre", "up"]) => Some(Place::Nth(0)),
        _ => has_any(&["out", "post", "down", "final", "head"]).then_some(Place::Last),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn likeness(a: &str, b: &str) -> f32 {
        Words::new(a).likeness(&Words::new(b))
    }

    #[test]
    fn synonyms_count_and_other_roles_contradict() {
        assert!(likeness("h.0.attn.wq", "layers.0.self_attn.q_proj") > 0.0);
        assert!(likeness("h.0.attn.wq", "layers.0.self_attn.k_proj") < 0.0);
    }

    #[test]
    fn a_word_that_only_one_name_has_counts_for_nothing() {
        assert_eq!(
            likeness("attn.query", "mha.q"),
            likeness("attn.query", "fancy.mha.q")
        );
    }

    #[test]
    fn a_norms_name_tells_when_it_runs() {
        let moment = |path| Words::of_module(path, 1).moment();
        assert_eq!(moment("layers.0.input_layernorm"), Some(Moment::Start));
        assert_eq!(
            moment("layers.0.post_attention_layernorm"),
            Some(Moment::AfterAttention)
        );
        assert_eq!(moment("layers.0.mixer_norm"), None);
    }

    #[test]
    fn a_fused_name_gives_its_parts_in_order() {
        assert_eq!(
            fused_roles("attn.query_key_value"),
            [Role::Query, Role::Key, Role::Value]
        );
        assert_eq!(fused_roles("mlp.up_gate_proj"), [Role::Up, Role::Gate]);
    }
}
