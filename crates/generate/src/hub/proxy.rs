//! Which proxy serves an address, by curl's rules.
//!
//! `ureq` has its own, which take one proxy for all schemes and match `no_proxy` only exactly.

use std::net::IpAddr;

use ureq::Proxy;
use ureq::http::Uri;

#[derive(Clone)]
pub(super) struct Proxies {
    http: Option<Setting>,
    https: Option<Setting>,
    exceptions: String,
}

#[derive(Clone)]
struct Setting {
    variable: String,
    address: String,
}

/// A proxy, and the variable that names it. Its address may hold a password, so messages omit it.
pub(super) struct Route<'a> {
    pub(super) proxy: Proxy,
    pub(super) variable: &'a str,
}

impl Proxies {
    pub(super) fn read(var: &dyn Fn(&str) -> Option<String>) -> Self {
        let setting = |name: &str| {
            let mut spellings = [name.to_owned(), name.to_uppercase()].into_iter();
            spellings.find_map(|variable| Some(Setting { address: var(&variable)?, variable }))
        };
        Self {
            http: setting("http_proxy").or_else(|| setting("all_proxy")),
            https: setting("https_proxy").or_else(|| setting("all_proxy")),
            exceptions: var("no_proxy").or_else(|| var("NO_PROXY")).unwrap_or_default(),
        }
    }

    /// `None` for a direct connection. A proxy that cannot be used is an error, never skipped.
    pub(super) fn route(&self, uri: &Uri) -> Result<Option<Route<'_>>, String> {
        let setting = if uri.scheme_str() == Some("https") { &self.https } else { &self.http };
        let host = uri.host().unwrap_or_default().trim_matches(['[', ']', '.']).to_lowercase();
        let mut exceptions = self.exceptions.split([',', ' ', '\t']);
        let is_direct = exceptions.any(|exception| covers(exception, &host));
        let Some(Setting { variable, address }) = setting.as_ref().filter(|_| !is_direct) else {
            return Ok(None);
        };
        match Proxy::new(address.trim()) {
            Ok(proxy) => Ok(Some(Route { proxy, variable })),
            Err(_) => Err(format!("{variable} is not the address of an HTTP or SOCKS proxy")),
        }
    }
}

/// Whether an entry of `no_proxy` names the host, a domain above it, or a network that holds it.
fn covers(exception: &str, host: &str) -> bool {
    if exception == "*" {
        return true;
    }
    if let Ok(address) = host.parse() {
        return is_in_network(address, exception).unwrap_or(false);
    }
    let domain = exception.trim_start_matches('*').trim_matches('.').to_lowercase();
    !domain.is_empty() && (host == domain || host.ends_with(&format!(".{domain}")))
}

fn is_in_network(address: IpAddr, network: &str) -> Option<bool> {
    let (base, prefix) = network.split_once('/').unwrap_or((network, "128"));
    let common_bits = match (address, base.trim_matches(['[', ']']).parse().ok()?) {
        (IpAddr::V4(a), IpAddr::V4(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
        (IpAddr::V6(a), IpAddr::V6(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
        _ => return None,
    };
    let width = if address.is_ipv4() { 32 } else { 128 };
    Some(common_bits >= prefix.parse::<u32>().ok()?.min(width))
}

#[cfg(test)]
mod tests {
    use crate::hub::environment::tests::hub;

    fn proxy(variables: &[&str], url: &str) -> Result<Option<String>, String> {
        let proxies = hub(variables).proxies;
        let route = proxies.route(&url.parse().unwrap())?;
        Ok(route.map(|route| route.proxy.host().into()))
    }

    #[test]
    fn the_scheme_picks_the_proxy() {
        let all = ["all_proxy=socks5://all", "HTTPS_PROXY=upper:1", "https_proxy=http://lower:1"];
        assert_eq!(proxy(&all, "https://a.test"), Ok(Some("lower".into())));
        assert_eq!(proxy(&all[..2], "https://a.test"), Ok(Some("upper".into())));
        assert_eq!(proxy(&all, "http://a.test"), Ok(Some("all".into())));
        assert_eq!(proxy(&all[1..], "http://a.test"), Ok(None));
        assert!(proxy(&["all_proxy=ftp://x"], "http://a.test").unwrap_err().contains("all_proxy"));
    }

    #[test]
    fn exceptions_are_domains_and_networks() {
        let variables = ["all_proxy=p:1", "no_proxy=a.test, B.test .c.test,,192.0.2.0/25,::1"];
        let is_direct = |host| proxy(&variables, &format!("http://{host}:80")).unwrap().is_none();
        for host in ["a.test", "b.test", "x.b.test", "c.test.", "192.0.2.127", "[::1]"] {
            assert!(is_direct(host), "{host}");
        }
        for host in ["xa.test", "test", "192.0.2.128", "[::2]"] {
            assert!(!is_direct(host), "{host}");
        }
        assert_eq!(proxy(&["all_proxy=p:1", "NO_PROXY=*"], "http://a.test"), Ok(None));
    }
}
