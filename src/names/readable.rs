//! Names as the programmer wrote them, for display and for recognising a function whose signature changed.

use std::borrow::Cow;

use cpp_demangle::{DemangleOptions, Symbol};

use super::{legacy_rust_path, suffix};

/// The name for people to read, with its suffixes kept. A name that is not mangled comes back as it is.
pub fn demangle(name: &str) -> Cow<'_, str> {
    let (symbol, suffixes) = split_symbol(name);
    match demangle_with(symbol, DemangleOptions::new()) {
        Some(text) => Cow::Owned(text + suffixes),
        None => Cow::Borrowed(name),
    }
}

/// The demangled name without scope, template arguments or parameters: `push_back` for
/// `std::vector<int>::push_back(int)`. A name that is not mangled has none.
pub fn base_name(name: &str) -> Option<String> {
    let text = demangle_with(split_symbol(name).0, DemangleOptions::new().no_params().no_return_type())?;
    Some(last_component(&text)).filter(|base| !base.is_empty())
}

/// The identifiers that a mangled name spells out, with a few false ones. Far quicker than demangling, and a base
/// name that is no operator is always among them.
pub fn identifiers(name: &str) -> impl Iterator<Item = &str> {
    let bytes = if name.starts_with("_Z") || name.starts_with("_R") { name.as_bytes() } else { &[] };
    // An identifier may end in digits, so every digit could start the next length.
    (0..bytes.len()).filter(|&start| matches!(bytes[start], b'1'..=b'9')).filter_map(move |start| {
        let end = start + bytes[start..].iter().take(4).take_while(|byte| byte.is_ascii_digit()).count();
        let length: usize = name[start..end].parse().ok()?;
        // Rust's v0 names put a separator before an identifier that starts with one.
        let end = end + usize::from(name.starts_with("_R") && bytes.get(end) == Some(&b'_'));
        name.get(end..end + length)
    })
}

fn split_symbol(name: &str) -> (&str, &str) {
    let stem = suffix::stem(name);
    name.split_at(stem.find(".__uniq.").unwrap_or(stem.len()))
}

fn demangle_with(symbol: &str, options: DemangleOptions) -> Option<String> {
    if symbol.starts_with("_R") || legacy_rust_path(symbol).is_some() {
        return rustc_demangle::try_demangle(symbol).ok().map(|name| format!("{name:#}"));
    }
    // Without the prefix, a C function called `i` would pass for the type `int`.
    symbol.starts_with("_Z").then(|| Symbol::new(symbol).ok()?.demangle_with_options(&options).ok())?
}

/// The last part of a path, less everything in brackets.
fn last_component(path: &str) -> String {
    let mut component = String::new();
    let mut depth = 0usize;
    let mut previous = ' ';
    for (position, character) in path.char_indices() {
        let rest = &path[position..];
        match character {
            // The brackets of `operator<` and `operator()` are not brackets.
            'o' if depth == 0 && !is_word(previous) && is_operator(rest) => return operator_name(rest).to_owned(),
            '<' | '(' | '[' => depth += 1,
            '>' if previous == '-' => {}
            '>' | ')' | ']' => depth = depth.saturating_sub(1),
            // Rust writes `f::<T>`.
            ':' if depth == 0 && previous == ':' && !rest.starts_with(":<") => component.clear(),
            ':' => {}
            _ if depth == 0 => component.push(character),
            _ => {}
        }
        previous = character;
    }
    component
}

fn is_word(character: char) -> bool {
    character.is_alphanumeric() || character == '_'
}

fn is_operator(text: &str) -> bool {
    text.strip_prefix("operator").is_some_and(|rest| rest.starts_with(|next| !is_word(next)))
}

fn operator_name(text: &str) -> &str {
    // The longest operator that starts with `<` is `<<=` or `<=>`; any later `<` opens template arguments.
    let symbol = &text["operator".len()..];
    let own = ["<<=", "<=>", "<<", "<=", "<"].iter().find(|own| symbol.starts_with(**own)).map_or(0, |own| own.len());
    let end = symbol[own..].find('<').map_or(symbol.len(), |position| own + position);
    text[.."operator".len() + end].trim_end()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn display_names_keep_their_suffixes() {
        assert_eq!(demangle("_ZL4stepjj.isra.0.cold"), "step(unsigned int, unsigned int).isra.0.cold");
        assert_eq!(demangle("_ZL1fv.__uniq.12"), "f().__uniq.12");
        assert_eq!(demangle("_ZN3app3run17h0123456789abcdefE"), "app::run");
        for plain in ["i", "main.cold", "_Znot mangled", ""] {
            assert_eq!(demangle(plain), plain);
        }
    }

    #[test]
    fn base_names_drop_scope_templates_and_parameters() {
        for (name, base) in [
            ("_ZNSt6vectorIiSaIiEE9push_backERKi", "push_back"),
            ("_ZN12_GLOBAL__N_14walkIiEEvT_.cold", "walk"),
            ("_ZNK1AclEi", "operator()"),
            ("_ZN1AlsIiEEvT_", "operator<<"),
            ("_ZN1A12operator_madEv", "operator_mad"),
            ("_ZN1AD2Ev", "~A"),
            ("_ZN1A4nameB5cxx11Ev", "name"),
            ("_ZN3app3run17h0123456789abcdefE", "run"),
            ("_RINvCs1234_7mycrate7examplelE", "example"),
        ] {
            assert_eq!(base_name(name).as_deref(), Some(base), "{name}");
        }
        assert_eq!(base_name("main"), None);
    }
}
