"""The words in which sheets of requests say what was asked for, who is verified, and how far a request has got.

Each pattern is for text as `plain` gives it. A word that is missing here makes a sheet more likely to be refused.
"""

import re
import unicodedata

_HUMP = re.compile("(?<=[a-z])(?=[A-Z])")
_WORD = re.compile(r"[^\W_]+")
_ARTICLE = re.compile(r"\bart(?:icle|ikel|iculo|icolo|igo)? ?(15|16|17|18|20|21)\b")  # Of the GDPR.
_SIGNS = (
    dict.fromkeys(range(0x300, 0x370), "")  # Accents
    | dict.fromkeys(map(ord, "\u2713\u2714\u2705\u2611"), " yes ")  # Ticks
    | dict.fromkeys(map(ord, "\u2717\u2718\u274c\u2610"), " no ")  # Crosses, and an empty box
    | {ord("\u0131"): "i"}
)


def plain(text: str) -> str:
    """Reduce a header or a cell to lower-case words without accents, with one space between them."""
    folded = unicodedata.normalize("NFKD", _HUMP.sub(" ", text).casefold()).translate(_SIGNS)
    words = " ".join(_WORD.findall(unicodedata.normalize("NFC", folded)))
    return _ARTICLE.sub(lambda found: "erasure" if found[1] == "17" else "access", words)


def _any_of(words: str) -> re.Pattern[str]:
    """Match any of these as a whole word. `*` stands for any letters, and `_` for a space."""
    choices = sorted(words.split(), key=len, reverse=True)
    either = "|".join(choices).replace("*", r"\w*").replace("_", " ")
    return re.compile(rf"\b(?:{either})\b")


# In cells

ERASURE = _any_of("""
    delet* eras* remov* forget forgotten rtbf purge *losch* *loesch* vergessenwerden
    suppression supprimer effac* oubli supresion suprimir elimin* borra* olvido cancellazione cancellare oblio
    exclusao excluir apaga* verwijder* wissen radering radera slet* poisto usuni* vymaz* silme удал* видал*
    削除* 消去* 删除* 刪除* 삭제*
""")
OTHER_REQUEST = _any_of("""
    access sar export* portab* copy download know disclos* rectif* correct correction restrict restriction object
    objection opt_?out do_not_sell do_not_share do_not_delete unsubscribe *auskunft* *berichtigung* *widerspruch*
    *einschrankung* *ubertragbarkeit* acces opposition limitation acceso oposicion limitacion accesso rettifica
    opposizione acesso retificacao correcao inzage correctie bezwaar tillgang registerutdrag innsyn indsigt dostep*
    sprostowanie erisim duzeltme доступ* исправлен* 開示* 訂正* 访问* 查阅* 更正* 열람* 정정*
""")
PLAINLY_OTHER = _any_of("access_form access request* do_not *auskunft* portab* rectif*")
# What stands around those without changing them, as in "Right to be forgotten".
FILLER = _any_of("""
    a account all and be customer data full gdpr ccpa cpra lgpd dsgvo rgpd form i info information me my of only or
    personal please request* right* send sale share subject the to user wants? antrag auf daten der meiner? recht
    d de des demande donnees droit l datos derecho al solicitud dados dati dei di diritto richiesta pedido verzoek
""")
YES = _any_of("""
    yes y true t 1 x ok verified confirmed approved passed valid ja j oui si sim tak ano evet kylla igen да так
    wahr vrai verdadero vero verdadeiro waar verifiziert bestatigt gepruft verifiee? verificad[oa] verificat[oa]
    はい 是 예
""")
NO = _any_of("""
    no n false f 0 none null nil nan n_a nein non nao nee nej nei ne nie ei nem hayir нет ні falsch faux falso onwaar
    いいえ 否 아니요 아니오
""")
UNVERIFIED = _any_of("""
    unverified unconfirmed not_(?:yet_)?(?:verified|confirmed) (?:awaiting|pending|failed|needs)_(?:id_)?verification
    (?:verification|id_check)_(?:pending|failed) nicht_(?:verifiziert|bestatigt|gepruft) unbestatigt ungepruft
    non_verifi* no_verificad* nao_verificad* niet_geverifieerd
""")
UNSETTLED = _any_of("pending failed waiting awaiting unknown tbd todo missing expired not offen ausstehend pendiente")
STOPPED = _any_of("""
    reject* denied declined refused withdrawn cancell?ed revoked (?:on_|legal_|litigation_)?hold litigation disputed?
    exempt* abgelehnt zuruckgezogen storniert rejetee? refusee? annulee? retiree rechazad[oa] retirad[oa] respint[oa]
    afgewezen ingetrokken
""")
# Even in the middle of a note.
PROTESTS = _any_of(
    "(?:do_not|don_t|never|not_to)_(?:delete|erase|remove|forget) (?:legal|litigation)_hold nicht_loschen"
)
PEOPLE = _any_of("customer client user member subscriber employee staff contractor applicant candidate lead prospect")
GO_AHEAD = _any_of("""
    open new received ready accepted approved verified confirmed to_?do in_progress offen neu genehmigt freigegeben
    ouverte? approuvee? abiert[oa] aprobad[oa]
""")

# In headers

VERIFICATION = _any_of("""
    verif* geverifieerd authenticated validated confirmed approved approval authori[sz]ed id_check* identity_check*
    *gepruft *prufung *verifiziert bestatigt legitimiert genehmigt freigegeben freigabe confirmee? validee?
    confirmad[oa] validad[oa] zweryfikowan* dogruland* подтвержд* 本人確認* *验证*
""")
NEGATION = _any_of("not non nicht unverified unconfirmed needs? requires? required pending failed")
PARTICULARS = _any_of("at on by date time method how via am von durch datum le par fecha por")
NOTES = _any_of("""
    notes? comments? remarks? memo description details reason notiz* *bemerkung* anmerkung* kommentar* commentaires?
    remarques? notas? comentarios? opmerking* комментарии 備考 备注
""")
HARMLESS = _any_of("""
    date dates *datum time timestamp day deadline fecha frist eingang country land pays pais region language lang
    locale sprache province jurisdiction (?:customer|user|account|subject|document|id|source|channel)_(?:type|status)
    дата 日付 日期
""")
# These are harmless only as far as the rest of the header and the cells are, as in "Ticket status" or "ID received".
DESCRIPTIVE = _any_of("""
    at on by due received created updated submitted *name names nom prenom nombre nome naam apellidos? requester
    requestor person contact company organi[sz]ation id number nr ref ticket link url e_?mail mail phone tel telefon*
    mobile address city regulation law namespace source channel system app product brand tenant plan tier owner
    assignee assigned handler agent *bearbeiter* team department priority имя 氏名 名前 姓名
""")
TYPE = _any_of("""
    type kind category action *typ art *anfrageart *antragsart aktion nature tipo soort rodzaj tur turu тип
    *種別 *種類 *类型 *유형
""")
REQUEST = _any_of("""
    request requested right rights *anfrage antrag anliegen demande droit solicitud derecho richiesta pedido verzoek
    запрос
""")
FINISHED = _any_of("processed done completed? finished handled erledigt")
STATUS = _any_of("*status stage decision outcome resolution stand statut etat estado stato durum статус 状態 状态")
