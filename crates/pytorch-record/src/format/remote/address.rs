//! Sources that name a server.

use std::path::Path;

/// `scheme://rest`, as a user typed or pasted it.
#[derive(Clone, Copy)]
pub struct Address<'a> {
    pub scheme: &'a str,
    pub rest: &'a str,
}

impl<'a> Address<'a> {
    pub fn of(path: &'a Path) -> Option<Self> {
        let (scheme, rest) = path
            .to_str()?
            .trim()
            .trim_matches(['"', '\''])
            .split_once("://")?;
        // One letter is a drive.
        let is_scheme = scheme.len() > 1 && scheme.bytes().all(|byte| byte.is_ascii_alphanumeric());
        is_scheme.then_some(Self { scheme, rest })
    }

    /// What follows a user's name and password.
    pub fn after_login(self) -> &'a str {
        let host = self.rest.split(['/', '?', '#']).next().unwrap_or_default();
        // A secret key may have slashes of its own.
        let has_open_password = !host.contains(['@', '['])
            && host
                .split_once(':')
                .is_some_and(|(_, port)| port.parse::<u16>().is_err());
        let login_end = if has_open_password {
            self.rest.find('@')
        } else {
            host.rfind('@')
        };
        login_end.map_or(self.rest, |end| &self.rest[end + 1..])
    }
}

/// A source for messages. An address loses its login and its query, which may be a signature.
pub fn shown(source: &Path) -> String {
    match Address::of(source) {
        Some(address) => {
            let place = address.after_login().split(['?', '#']).next();
            format!("{}://{}", address.scheme, place.unwrap_or_default())
        }
        // It may be an address that lacks its scheme.
        None => match source.to_string_lossy().split_once('?') {
            Some((place, query)) if query.contains('=') && !source.exists() => place.into(),
            _ => source.display().to_string(),
        },
    }
}
